import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxopt.errors import BadInput
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.inputs.feeds import Request, Trial, choose_trials
from onnxopt.inputs.samples import Sample
from onnxopt.runtime.process import RunFailed
from tests.kit import model, weights


def trials(text, samples=(), shapes=None, **constants):
    proto = model(text, **constants) if isinstance(text, str) else text
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(proto.SerializeToString(), options)

    def run(feed):
        try:
            return Trial(feed, dict(enumerate(session.run(None, feed))), is_real=False)
        except Exception as error:
            raise RunFailed(str(error)) from None

    labelled = {f"sample {index}": Sample(sample, 1 / len(samples)) for index, sample in enumerate(samples)}
    request = Request(labelled, shapes if isinstance(shapes, list) else [shapes or {}], most_samples=4)
    return choose_trials(load(Source(proto)), request, run, lambda: load(Source(proto)))[0]


def feeds(*arguments, **constants):
    return [trial.feed for trial in trials(*arguments, **constants)]


def shapes_of(found, *names):
    return [tuple(feed[name].shape for name in names) for feed in found]


def test_indices_fill_their_table_and_stay_inside():
    text = "(int64[N,S] ids) => (float[N,S,2] y) { i = Add(ids, shift) y = Gather(table, i) }"
    found = feeds(text, table=weights(12, 2), shift=2)
    assert shapes_of(found, "ids") == [((1, 128),), ((2, 64),), ((3, 35),)]
    assert all(set(feed["ids"].ravel()) == set(range(10)) for feed in found)


@pytest.mark.parametrize(("name", "use"), [("attention_mask", "Relu(f)"), ("valid", "Sub(one, f)")])
def test_masks_are_full_then_padded_right_then_left(name, use):
    text = f"(int64[N,S] {name}) => (float[N,S] y) {{ f = Cast<to=1>({name}) y = {use} }}"
    full, right, left = (feed[name] for feed in feeds(text, one=1.0))
    assert full.all() and right[:, 0].all() and left[:, -1].all()
    assert not right[:, -1].any() and not left[:, 0].any()
    assert len(set(left.sum(axis=1))) == len(left)


def test_padding_token_is_used_where_the_model_looks_for_it():
    text = "(int64[N,S] ids) => (float[N,S] y, bool[N,S] m) { y = Gather(table, ids) m = Equal(ids, pad) }"
    assert (feeds(text, table=weights(500), pad=1)[1]["ids"][:, -5:] == 1).all()


DECODER = """(float[{}] x, float[{}] mask, float[{}] cache) => (float[?,?,2] present, float[?,?,2] y) {{
    present = Concat<axis=1>(cache, x)
    m = Unsqueeze(mask, last) both = Concat<axis=2>(present, m) y = Slice(both, start, end, last) }}"""
SLICE = {"last": [2], "start": [0], "end": [2]}


@pytest.mark.parametrize("declared", [("B,S,2", "B,T", "B,P,2"), ("?,?,2", "?,?", "?,?,2")])
def test_a_decoders_mask_covers_its_cache_and_the_new_tokens(declared):
    text = DECODER.format(*declared)
    lengths = [[shape[1] for shape in each] for each in shapes_of(feeds(text, **SLICE), "x", "cache", "mask")]
    assert lengths == [[1, 127, 128], [32, 0, 32], [2, 63, 65], [9, 0, 9]]


def test_a_decoders_cache_follows_from_the_given_shapes():
    found = feeds(DECODER.format("B,S,2", "B,T", "B,P,2"), shapes={"x": (2, 5, 2), "mask": (2, 24)}, **SLICE)
    assert found[0]["cache"].shape == (2, 19, 2)


SWITCH = """(float[N,S] x, int64 rate) => (float[N,?] y) { fast = Equal(rate, usual)
    y = If(fast) <then_branch = a() => (float[N,?] p) { p = MatMul(x, wide) },
                  else_branch = b() => (float[N,?] q) { q = MatMul(x, narrow) }> }"""


@pytest.mark.parametrize("samples", [[], [{"x": weights(1, 512), "rate": np.array(16000)}]])
def test_both_branches_of_a_switch_run_each_at_its_own_size(samples):
    found = feeds(SWITCH, samples, usual=16000, wide=weights(512, 2), narrow=weights(256, 2))
    assert {(int(feed["rate"]), feed["x"].shape[1]) for feed in found} == {(16000, 512), (8000, 256)}
    assert found[0]["rate"] == 16000


PAIR = "(float[N,S] a, float[N,T] b) => (float[N,?] y) { y = Concat<axis=1>(a, b) }"
SAMPLES = [{"a": weights(1, 4), "b": weights(1, 6)}, {"a": weights(2, 9), "b": weights(2, 7)}]


def test_the_sample_of_the_given_shape_comes_first():
    found = feeds(PAIR, SAMPLES, {"a": (2, 9)})
    assert found[0] is SAMPLES[1] and found[1] is SAMPLES[0]


def test_a_shape_that_no_sample_has_is_made_up_like_the_samples():
    found = feeds(PAIR, SAMPLES, {"a": (5, 3)})
    assert shapes_of(found, "a", "b")[:3] == [((5, 3), (5, 6)), ((1, 4), (1, 6)), ((2, 9), (2, 7))]


def test_what_the_model_rejects_is_bad_input():
    with pytest.raises(BadInput, match="fails at the given --shape"):
        feeds(PAIR, shapes={"a": (2, 3), "b": (4, 3)})
    with pytest.raises(BadInput, match="fails on sample 0"):
        feeds(PAIR, [{"a": weights(1, 4), "b": weights(2, 6)}])


def test_sizes_are_tried_until_the_model_takes_one():
    text = "(float[N,S] x) => (float[N,?,32] y) { y = Reshape(x, shape) }"
    assert shapes_of(feeds(text, shape=[0, -1, 32]), "x") == [((1, 128),), ((2, 64),), ((3, 32),)]


def test_each_size_that_is_asked_for_has_an_equal_share():
    found = trials(PAIR, SAMPLES, [{"a": (2, 9)}, {"a": (5, 3)}])
    assert [(t.shapes["a"], t.share, t.is_real) for t in found[:3]] == [
        ((2, 9), 0.5, True),
        ((5, 3), 0.5, False),
        ((1, 4), 0, True),
    ]


def test_a_few_varied_samples_stand_for_many():
    samples = [{"a": weights(1, n), "b": weights(1, 2)} for n in [*[20] * 12, 21, 22, 1, 300]]
    samples[5]["a"] = samples[5]["a"] * 1000
    real = [trial for trial in trials(PAIR, samples) if trial.is_real]
    assert sorted((trial.shapes["a"][1], trial.share) for trial in real) == [
        (1, 1 / 16),
        (20, 1 / 16),
        (20, 13 / 16),
        (300, 1 / 16),
    ]
    assert real[0].share == 13 / 16


@pytest.mark.parametrize(
    ("declared", "nodes", "first"),
    [
        ("N,C,H,W", "y = Conv(x, image_filter)", (1, 6, 224, 224)),
        ("N,H,W,C", "t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, image_filter)", (1, 224, 224, 6)),
        ("N,S,D", "y = MatMul(x, matrix)", (1, 128, 100)),
        ("N,D", "c = Concat<axis=1>(x, x) y = MatMul(c, matrix)", (1, 50)),
        ("N,6,H,W", "c = Conv(x, image_filter) f = Flatten(c) y = MatMul(f, matrix)", (1, 6, 7, 7)),
        ("N,T", "y = Reshape(x, frames)", (1, 441)),
        ("N,6,H,W", "c = Conv(x, image_filter) y = Add(c, positions)", (1, 6, 61, 61)),
        ("N,6,T", "y = MaxPool<kernel_shape=[3000]>(x)", (1, 6, 4096)),
        ("T,B,D", "y = GRU<hidden_size=2>(x, gates, state_gates)", (128, 1, 5)),
        ("N,T", "u = Unsqueeze(x, one) y = Conv<strides=[5]>(u, sound_filter)", (1, 80000)),
        ("N,T,80", "y = Relu(x)", (1, 500, 80)),
        ("", "r = Relu(x) y = Conv(r, image_filter)", (1, 6, 224, 224)),
        ("", "y = GRU<hidden_size=2>(x, gates, state_gates)", (128, 1, 5)),
    ],
)
def test_the_graph_tells_the_size(declared, nodes, first):
    constants = {
        "image_filter": weights(4, 6, 3, 3),
        "sound_filter": weights(2, 1, 10),
        "matrix": weights(100, 2),
        "gates": weights(1, 6, 5),
        "state_gates": weights(1, 6, 2),
        "one": [1],
        "frames": [0, -1, 441],
        "positions": weights(59, 59),
    }
    found = feeds(f"(float[{declared}] x) => (float[] y) {{ {nodes} }}", **constants)
    assert found[0]["x"].shape == first
    assert len({feed["x"].shape for feed in found}) == 3


@pytest.mark.parametrize(
    ("declared", "weight", "metadata", "first"),
    [
        ("N,3,H,W", (1, 3, 1, 1), {"imgsz": "[320, 416]"}, (1, 3, 320, 416)),
        ("N,3,H,W", (1, 3, 1, 1), {"imgsz": "[900000, 900000]"}, (1, 3, 224, 224)),
        ("N,1,T", (1, 1, 9), {"sample_rate": "8000"}, (1, 1, 40000)),
    ],
)
def test_metadata_tells_the_size(declared, weight, metadata, first):
    proto = model(f"(float[{declared}] x) => (float[] y) {{ y = Conv(x, w) }}", w=weights(*weight))
    onnx.helper.set_model_props(proto, metadata)
    assert feeds(proto)[0]["x"].shape == first


def test_a_decoder_attends_to_a_whole_encoded_text():
    text = """(float[B,E] encoder_mask, int64[B,S] ids, float[B,E,2] encoded, float[B,past,2] cache)
        => (float[B,?,2] present, float[B,?,?] y) {
        x = Gather(table, ids)  present = Concat<axis=1>(cache, x)
        keys = Transpose<perm=[0,2,1]>(encoded)  scores = MatMul(x, keys)
        m = Unsqueeze(encoder_mask, one)  y = Mul(scores, m) }"""
    step, prefill, *_ = trials(text, table=weights(9, 2), one=[1])
    assert list(step.shapes.values()) == [(1, 128), (1, 1), (1, 128, 2), (1, 127, 2)]
    assert list(prefill.shapes.values()) == [(1, 128), (1, 32), (1, 128, 2), (1, 0, 2)]
    assert step.share + prefill.share == 1


@pytest.mark.parametrize(
    ("given", "nodes", "result"),
    [
        (
            "float[2]",
            'i = Cast<to=7>(s) c = Concat<axis=0>(lead, i) y = Resize(x, "", "", c)',
            (1, 2, 224, 224),
        ),
        ("int64[4]", 'y = Resize(x, "", "", s)', (1, 2, 224, 224)),
        (
            "float[2]",
            'f = Mul(s, quarter) i = Cast<to=7>(f) c = Concat<axis=0>(lead, i) y = Resize(x, "", "", c)',
            (1, 2, 56, 56),
        ),
        ("int64[4]", "from, to = Split(s) y = Slice(x, from, to)", (1, 2, 3, 5)),
        ("float[4]", 'y = Resize(x, "", s)', (1, 2, 6, 10)),
        ("int64[2]", "y = Reshape(x, s)", (6, 5)),
        ("int64[4]", "y = Expand(x, s)", (2, 2, 3, 5)),
    ],
)
def test_values_that_are_sizes(given, nodes, result):
    found = trials(f"(float[1,2,3,5] x, {given} s) => (float[] y) {{ {nodes} }}", lead=[1, 2], quarter=0.25)
    assert len(found) == 3 and found[0].outputs[0].shape == result


@pytest.mark.parametrize(
    ("declared", "name", "nodes", "axis"),
    [
        ("?,?,5", "n", "y = GRU<hidden_size=2>(x, gates, state_gates, , n)", 0),
        ("?,5,?", "x_lens", "y = Cast<to=1>(x_lens)", 2),
        (
            "?,5,?",
            "n",
            "s = Shape(x) t = Gather(s, two) r = Range(zero, t, step) u = Unsqueeze(n, one) m = Less(r, u) "
            "y = Cast<to=1>(m)",
            2,
        ),
    ],
)
def test_lengths_fit_their_axis(declared, name, nodes, axis):
    text = (
        f"(float[{declared}] x, {'int32' if axis == 0 else 'int64'}[?] {name}) => (float[] y) {{ {nodes} }}"
    )
    constants = {"gates": weights(1, 6, 5), "state_gates": weights(1, 6, 2)}
    found = feeds(text, one=[1], two=2, zero=0, step=1, **constants)
    assert [len(set(feed[name])) for feed in found] == [1, 2, 3]
    assert all(feed[name].max() == feed["x"].shape[axis] > 30 for feed in found)


def test_the_tables_of_a_fused_op():
    text = """(int32[B,S] a, int32[B,S] b) => (float[B,S,4] y) {
        y, count = com.microsoft.EmbedLayerNormalization(a, b, words, places, segments, gain, gain) }"""
    tables = {"words": weights(30, 4), "places": weights(512, 4), "segments": weights(2, 4)}
    first = feeds(text, domains={"com.microsoft": 1}, gain=weights(4), **tables)[0]
    assert (first["a"].max(), first["b"].max()) == (29, 1)


def test_each_column_gets_its_own_categories():
    text = """(string[N,2] x) => (float[N,?] y) {
        a = Gather<axis=1>(x, first)  b = Gather<axis=1>(x, second)
        p = ai.onnx.ml.OneHotEncoder<cats_strings=["Lima","Oslo"], zeros=0>(a)
        q = ai.onnx.ml.OneHotEncoder<cats_strings=["S","M","L"], zeros=0>(b)
        y = Concat<axis=1>(p, q) }"""
    assert len(feeds(text, domains={"ai.onnx.ml": 1}, first=0, second=1)) == 3


def test_a_map_gets_the_keys_that_the_model_knows():
    text = """(map(string, float) x) => (float[1,3] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary=["age","height","weight"]>(x) }"""
    found = trials(text, domains={"ai.onnx.ml": 1})
    assert [np.count_nonzero(trial.outputs[0]) for trial in found] == [3, 2, 2]


def test_integers_of_unknown_meaning_are_made_smaller_until_they_fit():
    text = "(int64[N,S] x) => (float[N,S] y) { i = Mul(x, two) y = Gather(table, i) }"
    assert [set(feed["x"].flat) for feed in feeds(text, two=2, table=weights(3))] == [{0, 1}] * 3


def test_a_large_input_is_checked_at_no_more_than_twice_its_size():
    found = feeds("(float[N,3,224,224] x) => (float[] y) { y = Relu(x) }")
    assert [len(feed["x"]) for feed in found] == [1, 2, 1]


def test_a_recurrent_state_follows_the_batch():
    text = """(float[?,?,?] x, float[?,?,?] h) => (float[] y) {
        t = Transpose<perm=[1,0,2]>(x)  y = GRU<hidden_size=3, direction="bidirectional">(t, w, r, , , h) }"""
    found = feeds(text, w=weights(2, 9, 7), r=weights(2, 9, 3))
    assert shapes_of(found, "x", "h")[:2] == [((1, 128, 7), (2, 1, 3)), ((2, 64, 7), (2, 2, 3))]


def test_indices_into_another_input_cover_its_rows():
    first = feeds("(float[?,4] x, int64[2,?] edges) => (float[] y) { y = Gather(x, edges) }")[0]
    assert 100 < first["edges"].max() < len(first["x"])
