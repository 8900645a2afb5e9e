import numpy as np
import onnxruntime as ort
import pytest

from onnxopt.errors import BadInput
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.inputs.feeds import Trial, choose_trials
from onnxopt.inputs.samples import Sample
from onnxopt.runtime.process import RunFailed
from tests.kit import model, weights


def feeds(text, samples=(), shapes=None, **constants):
    proto, options = model(text, **constants), ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(proto.SerializeToString(), options)

    def run(feed):
        try:
            return Trial(feed, dict(enumerate(session.run(None, feed))), is_real=False)
        except Exception as error:
            raise RunFailed(str(error)) from None

    labelled = {f"sample {index}": Sample(sample, 1 / len(samples)) for index, sample in enumerate(samples)}
    return [trial.feed for trial in choose_trials(load(Source(proto)), labelled, shapes or {}, run)]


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
    assert lengths == [[1, 127, 128], [2, 63, 65], [9, 0, 9]]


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
