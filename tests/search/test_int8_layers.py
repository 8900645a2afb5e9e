"""int8 and int4 beyond plain dense layers: tables, branches, LSTM, mobile blocks, and narrow storage."""

import numpy as np
import pytest

from onnxopt.check.compare import relative_l2
from onnxopt.errors import BadInput
from onnxopt.graph.protos import all_nodes, graphs
from onnxopt.runtime.timer import Timer
from onnxopt.search import int8
from onnxopt.search.int8 import costs, search
from onnxopt.search.int8.storage import Fit
from onnxopt.search.int8.unit import Form
from onnxopt.search.int8.weights import BlockWeights
from tests import kit
from tests.kit import model, run, weights
from tests.search.networks import bottleneck, mlp, samples
from tests.search.test_int8 import DENSE_FORMS, forms, optimize, quantize, said, timer, unseen_error

TABLE = weights(600, 96) * (1 + np.arange(96) % 3).astype(np.float32)
EVERY_ID = {"ids": np.arange(-600, 600).reshape(2, -1)}


def texts(count=8):
    return [{"ids": np.random.default_rng(seed).integers(0, 600, (2, 24))} for seed in range(count)]


def error_on(feed, before, after):
    pairs = zip(run(before, feed), run(after, feed, optimized=True), strict=True)
    return max(relative_l2(*pair) for pair in pairs)


def stored(proto):
    return sum(tensor.ByteSize() for graph in graphs(proto.graph) for tensor in graph.initializer)


def ops_of(proto):
    return [node.op_type for node in all_nodes(proto)]


@pytest.mark.parametrize("target", ["ort-cpu", "portable"])
def test_a_table_is_widened_row_by_row(target):
    before = model("(int64[N,T] ids) => (float[N,T,96] y) { y = Gather(table, ids) }", table=TABLE)
    after = quantize(before, samples=texts(), target=target)
    assert forms(after) == {"y": "rows"} and stored(after.proto) < 0.27 * stored(before)
    assert after.ops.index("Gather") < after.ops.index("Cast")
    assert 0 < error_on(EVERY_ID, before, after.proto) < 0.01
    assert run(after.proto, {"ids": np.zeros((2, 0), np.int64)})[0].shape == (2, 0, 96)


def test_a_table_is_taken_for_its_size_though_nothing_gets_faster():
    before = model("(int64[N,T] ids) => (float[N,T,96] y) { y = Gather(table, ids) }", table=TABLE)
    assert optimize(before, samples=texts(), tune=5, timer=timer(1))[1].tuning.int8 == {"y": "rows"}


def test_a_table_that_something_else_reads_is_not_stored_twice():
    before = model(
        "(int64[N,T] ids) => (float[N,T,96] y, float[N,T,600] z) { y = Gather(table, ids) z = Einsum<equation=\"ntc,vc->ntv\">(y, table) }",
        table=TABLE,
    )  # fmt: skip
    assert forms(quantize(before, samples=texts(), only=["cleanup"])) == {"y": "fp32"}


def test_a_few_tokens_allow_only_the_most_accurate_forms():
    feeds = [kit.feed_for(mlp(), {"N": 1, "T": 1}, seed) for seed in range(8)]
    layers = said(quantize(mlp(), samples=feeds, tune=60), "int8 layer")
    assert {each.data["form"] for each in layers.values()} <= {
        "blocks",
        "rotated_blocks",
        "rotated_per_token",
    }


def test_sensitivities_get_fewer_runs_where_the_samples_are_larger_than_the_timed_input(monkeypatch):
    runs, measure = [], search.measured_sensitivities
    monkeypatch.setattr(
        search, "measured_sensitivities", lambda *given: runs.append(given[-1]) or measure(*given)
    )
    for lengths in [1] * 8, [1] * 6 + [500] * 2:
        feeds = [kit.feed_for(mlp(), {"N": 1, "T": length}, seed) for seed, length in enumerate(lengths)]
        quantize(mlp(), samples=feeds, shapes={"x": (1, 1, 96)}, tune=60, max_error=1e-4)
    assert runs[1] < runs[0] / 20


def one_layer(w):
    return model(f"(float[N,T,{len(w)}] x) => (float[N,T,M] y) {{ y = MatMul(x, w) }}", w=w)


def tokens(gains, count, seed):
    return {"x": weights(1, count, len(gains), seed=seed) * gains}


@pytest.mark.parametrize(
    ("form", "peak", "error"),
    [(Form.BLOCKS, 100, 0.013), (Form.ROTATED_BLOCKS, 100, 0.01), (Form.BLOCKS, 1, 0.01)],
)
def test_a_few_tokens_are_smoothed_only_if_they_agree_on_the_loud_channels(only, form, peak, error):
    only(form)
    gains = np.where(np.arange(128) % 40, 1, peak).astype(np.float32)
    before = one_layer(weights(128, 64) / gains[:, None])
    after = quantize(before, samples=[tokens(gains, 1, seed) for seed in range(8)], max_error=1)
    assert ("Mul" in after.ops) == (peak > 1)
    assert 0 < error_on(tokens(gains, 50, 9), before, after.proto) < 2 * error


def test_smoothing_sees_one_outsize_weight_among_many_output_channels(only):
    """A loud neuron writes into one channel of the residual stream, as in BERT."""
    only(Form.ROTATED_PER_TOKEN)
    w, gains = weights(96, 1000), np.ones(96, np.float32)
    w[7, 3], gains[7] = 80, 30

    def feed(seed):
        x = tokens(np.ones(96, np.float32), 64, seed)["x"]
        x[0, 0] *= gains
        return {"x": x}

    after, unseen = quantize(before := one_layer(w), samples=list(map(feed, range(8)))), feed(9)
    unseen["x"][..., 7] = 0
    gaps = np.linalg.norm(run(before, unseen)[0] - run(after.proto, unseen)[0], axis=(0, 1))
    assert 0 < gaps[3] < 12 * np.median(gaps)


def test_a_sibling_with_small_weights_is_fed_as_little_noise_as_it_makes(only):
    """As a query is, whose weights have taken the attention's scale in."""
    only(Form.SMOOTHED)
    before = model(
        "(float[N,T,96] x) => (float[N,T,96] q, float[N,T,96] k) { q = MatMul(x, w) k = MatMul(x, v) }",
        w=weights(96, 96, scale=0.01), v=weights(96, 96, seed=1),
    )  # fmt: skip
    found = []
    measure = search.measured_sensitivities
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            search, "measured_sensitivities", lambda *given: found.append(measure(*given)) or found[0]
        )
        quantize(before, max_error=1e-4, only=["cleanup"])
    ((unit, sensitivity),) = found[0].items()
    assert sensitivity * unit.power == pytest.approx(1.3, rel=0.3)


def tied(head="y = MatMul(h, w)", w=TABLE.T):
    text = f"(int64[N,T] ids) => (float[N,T,96] e, float[N,T,600] y) {{ e = Gather(table, ids) h = Sin(e) {head} }}"
    return model(text, table=TABLE, **({} if w is None else {"w": w}))


@pytest.mark.parametrize("form", [*DENSE_FORMS, Form.INT4_32, Form.INT4_64])
def test_a_tied_table_is_stored_once_in_every_form(only, form):
    only(form)
    is_int4 = form.bytes_per_weight < 1
    gains = 1 + np.arange(96, dtype=np.float32)[:, None] / 96
    after = quantize(
        before := tied(w=TABLE.T * gains), samples=texts(), precision="int4" if is_int4 else "int8"
    )
    assert forms(after) == {"e": form.key, "y": form.key}
    assert stored(after.proto) < 1.5 * form.bytes_per_weight * TABLE.size
    assert 0 < error_on(EVERY_ID, before, after.proto) < (0.15 if is_int4 else 0.03)
    assert run(after.proto, {"ids": np.zeros((2, 0), np.int64)})[0].shape == (2, 0, 96)


def test_a_head_that_transposes_the_table_is_tied_too():
    after = quantize(before := tied("t = Transpose(table) y = MatMul(h, t)", None), samples=texts())
    assert stored(after.proto) < 0.35 * stored(before) and error_on(EVERY_ID, before, after.proto) < 0.03


def test_a_table_that_differs_in_one_row_is_not_tied():
    other = TABLE.copy()
    other[3] = 1
    after = quantize(before := tied(w=other.T), samples=texts())
    assert forms(after)["e"] == "rows" and error_on({"ids": np.array([[3]])}, before, after.proto) < 0.03


BRANCHES = """(float[N,T,96] x, bool c) => (float[N,T,96] y) { y = If(c) <
    then_branch = first () => (float[N,T,96] p) { s = Sin(x) p = MatMul(s, w) },
    else_branch = second () => (float[N,T,96] q) { t = Cos(x) u = MatMul(t, w) r = MatMul(x, v) q = Mul(u, r) }> }"""


def branching(taken):
    before = model(BRANCHES, w=weights(96, 96), v=weights(96, 96, seed=1))
    return before, [feed | {"c": np.array(taken(index))} for index, feed in enumerate(samples(before))]


@pytest.mark.parametrize("form", [Form.SMOOTHED, Form.BLOCKS])
def test_branches_share_one_quantized_weight(only, form):
    only(form)
    before, feeds = branching(lambda index: index < 4)
    after = quantize(before, samples=feeds)
    assert forms(after) == dict.fromkeys("pur", form.key) and "branches" not in said(after, "int8")
    assert stored(after.proto) < 0.42 * stored(before)
    for taken in True, False:
        assert 0 < error_on(samples(before, 1, 50)[0] | {"c": np.array(taken)}, before, after.proto) < 0.03


def test_a_branch_that_no_sample_takes_is_told():
    before, feeds = branching(lambda _: True)
    after = quantize(before, samples=feeds)
    assert forms(after)["p"] == forms(after)["u"] != "fp32"
    assert "no sample" in said(after, "int8 layer")["r"].text
    assert "2 layers" in said(after, "int8")["branches"].text


def test_sensitivities_are_measured_in_the_branch_that_runs():
    before, feeds = branching(lambda index: index < 4)
    assert "allows nothing" in said(quantize(before, samples=feeds, max_error=1e-5), "int8")["result"].text


@pytest.mark.parametrize(("budget", "is_quantized"), [(0.05, True), (1e-5, False)])
def test_a_layer_in_a_loop(budget, is_quantized):
    before = model(
        """(float[N,T,96] x) => (float[N,U,96] y) { y = Loop(trips, "", x) <
            body = step (int64 i, bool go, float[N,A,96] s) => (bool on, float[N,B,96] grown) {
                on = Identity(go) m = MatMul(s, w) t = Tanh(m) grown = Concat<axis=1>(s, t) }> }""",
        trips=3, w=weights(96, 96, scale=0.05),
    )  # fmt: skip
    after = quantize(before, max_error=budget, only=["cleanup"])
    assert ("MatMulIntegerToFloat" in ops_of(after.proto)) == is_quantized
    assert unseen_error(before, after.proto) < budget


def test_a_layer_in_another_kind_of_subgraph_says_why_it_stays():
    before = model(
        """(float[N,T,96] x) => (float[N,T,96] y) { s = SequenceConstruct(x) m = SequenceMap(s) <
            body = each (float[N,T,96] a) => (float[N,T,96] b) { b = MatMul(a, w) }>
            y = ConcatFromSequence<axis=0>(m) }""",
        w=weights(96, 96),
    )  # fmt: skip
    assert "inside a SequenceMap" in said(quantize(before, only=["cleanup"]), "int8 layer")["b"].text


def lstm(outputs="y, h, c", settings="", directions=1, lengths=""):
    declared = ", ".join(
        f"float[{'T,' * (name == 'y')}{directions},N,64] {name}" for name in "yhc" if name in outputs
    )
    return model(
        f"(float[T,N,96] x, float[{directions},N,64] h0) => ({declared}) "
        f'{{ {outputs} = LSTM<hidden_size=64 {settings}>(x, w, r, b, "{lengths}", h0) }}',
        w=weights(directions, 256, 96, scale=0.05), r=weights(directions, 256, 64, scale=0.05), b=weights(directions, 512),
    )  # fmt: skip


@pytest.mark.parametrize(
    "before", [lstm(), lstm('"", h'), lstm("y", ', direction="bidirectional", layout=0, clip=3.0', 2)]
)
def test_lstm(before):
    before.graph.node[0].name = "lstm"
    after = quantize(before)
    assert after.ops == ["DynamicQuantizeLSTM"] and 0 < unseen_error(before, after.proto) < 0.03
    assert quantize(before, max_error=1e-4).ops == ["LSTM"]


def test_lstm_has_no_portable_form():
    assert "no portable" in said(quantize(lstm(), target="portable"), "int8 layer")["y"].text


def prequantized(dtype="float"):
    rounded = BlockWeights.of(weights(128, 96), Form.INT4_32)
    return model(
        f"({dtype}[N,T,96] x) => ({dtype}[N,T,128] y) "
        "{ y = com.microsoft.MatMulNBits<K=96, N=128, bits=4, block_size=32>(x, w, s, z) }",
        domains={"com.microsoft": 1}, w=rounded.data, z=rounded.zeros,
        s=rounded.scale.astype(np.float32 if dtype == "float" else np.float16),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_matmulnbits_gets_int8_activations(dtype):
    after = quantize(before := prequantized(dtype))
    assert after.attribute("MatMulNBits", "accuracy_level") == 4
    assert unseen_error(before, after.proto) < 0.02
    assert "quantize" not in quantize(after.proto).rules


def half_mlp():
    return model(
        "(float16[N,T,96] x) => (float16[N,T,96] y) { a = MatMul(x, w) s = Softsign(a) y = MatMul(s, v) }",
        w=weights(96, 128).astype(np.float16), v=weights(128, 96).astype(np.float16),
    )  # fmt: skip


def test_a_model_that_arrives_in_half():
    result, report = optimize(before := half_mlp())
    assert report.tuning.converted == 2 and not report.rollbacks and ops_of(result).count("Cast") == 2
    assert list(result.graph.output) == list(before.graph.output) and 0 < unseen_error(before, result) < 0.05


def test_a_half_model_that_cannot_be_quantized_does_not_grow():
    result, report = optimize(before := half_mlp(), max_error=0.002)
    assert report.tuning.converted == 0 and stored(result) < 1.01 * stored(before)


def test_the_real_timer_times_every_kind_of_unit(monkeypatch):
    found = []
    monkeypatch.setattr(search.Int8Search, "best", lambda self: found.extend(self.costs.gains.items()))
    cases = [(lstm(), None), (prequantized(), None), (bottleneck(), None), branching(lambda index: index < 4)]
    for before, feeds in [*cases, (tied("t = Transpose(table) y = MatMul(h, t)", None), texts())]:
        quantize(
            before, samples=feeds or samples(before), tune=1, timer=Timer(kit.RUNTIME, 1), only=["cleanup"]
        )
    assert len(found) == 8 and all(set(gains) == set(unit.forms) for unit, gains in found)


def upsampler():
    return model(
        "(float[N,256,T] x) => (float[N,128,U] y) { a = ConvTranspose<dilations=[2]>(x, w) s = Softsign(a) y = ConvTranspose<dilations=[2]>(s, v) }",
        w=weights(256, 128, 5, scale=0.03), v=weights(128, 128, 5, scale=0.03),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("options", "types"),
    [
        ({}, {"w": "int8", "v": "int8"}),
        ({"max_error": 0.002}, {"w": "fp16", "v": "fp16"}),
        ({"keep_fp32": ["y"]}, {"w": "int8"}),
    ],
)
def test_a_layer_that_stays_in_fp32_is_stored_narrowly(options, types):
    result, report = optimize(before := upsampler(), only=["cleanup"], **options)
    assert next(each for each in report.findings if each.subject == "storage").data["weights"] == types
    assert not report.rollbacks and stored(result) < 0.54 * stored(before)
    assert 0 < unseen_error(before, result) < options.get("max_error", 0.05)


@pytest.mark.parametrize("opset", [11, 18])
def test_storage_takes_any_size_and_keeps_quiet_rows_beside_loud_ones(opset):
    w = weights(911, 111) * np.geomspace(1e-3, 1, 911, dtype=np.float32)[:, None]
    w[9] = 0
    before = model("(float[111,T] x) => (float[911,T] y) { y = MatMul(w, x) }", opset=opset, w=w)
    after = quantize(before, only=["cleanup"])
    (restored,) = run(after.proto, {"x": np.eye(111, dtype=np.float32)}, optimized=True)
    assert stored(after.proto) < 0.29 * stored(before)
    assert (np.linalg.norm(restored - w, axis=1) <= 0.006 * np.linalg.norm(w, axis=1)).all()


@pytest.mark.parametrize(("saved_share", "gives_way"), [(2, True), (0, False)])
def test_speed_gives_way_to_storage_that_is_worth_it(monkeypatch, saved_share, gives_way):
    fastest, verdicts = forms(quantize(before := mlp())), iter([False, True])
    monkeypatch.setattr(
        int8, "narrowest_fit", lambda *_, **__: Fit(next(verdicts), saved_share * stored(before))
    )
    assert (forms(quantize(before)) != fastest) == gives_way


def test_storage_too_is_held_to_the_budget():
    assert "store_narrowly" not in quantize(upsampler(), max_error=1e-5).rules


def test_a_huge_layer_is_judged_by_the_timings_of_the_others(monkeypatch):
    monkeypatch.setattr(costs, "_MOST_TIMED_WEIGHTS", 96 * 128)
    before = model(
        "(float[N,T,96] x) => (float[N,T,256] y) { a = MatMul(x, w) r = Relu(a) y = MatMul(r, v) }",
        w=weights(96, 128), v=weights(128, 256),
    )  # fmt: skip
    layers = said(quantize(before, tune=60, timer=(counting := timer())), "int8 layer")
    assert counting.regions_timed == 1 and layers["y"].data["saved_ms"] > 2 * layers["a"].data["saved_ms"]


@pytest.mark.parametrize("form", [Form.INT4_32, Form.INT4_64])
def test_compensation_helps_4_bit_weights_on_unseen_rows(form):
    w, mixing = weights(40, 200), weights(8, 200)
    seen, unseen = (
        weights(600, 8, seed=seed) @ mixing + weights(600, 200, scale=0.05, seed=seed) for seed in (1, 2)
    )
    plain, compensated = (
        relative_l2(unseen @ w.T, unseen @ BlockWeights.of(w, form, rows).values.T) for rows in (None, seen)
    )
    assert compensated < 0.5 * plain < 0.05


def test_int4_keeps_8_bits_where_the_output_feels_it():
    before = model(
        "(float[N,T,128] x, float[N,T,128] z) => (float[N,T,96] y) { loud = MatMul(x, w) a = MatMul(z, v) t = Relu(a) s = Mul(t, k) y = Add(loud, s) }",
        w=weights(128, 96), v=weights(128, 96, seed=1), k=0.05,
    )  # fmt: skip
    after = quantize(before, precision="int4", max_error=0.03, only=["cleanup"])
    assert forms(after)["a"].startswith("int4") and forms(after)["loud"] in {form.key for form in DENSE_FORMS}
    assert "1 of 2 layers are in int4, and 1 in int8" in said(after, "int8")["result"].text
    assert 0 < unseen_error(before, after.proto) < 0.03


def test_int4_is_taken_for_its_size_and_its_plan_is_replayed(tmp_path):
    result, report = optimize(before := mlp(), precision="int4", tune=5, timer=timer(1.05))
    assert set(report.tuning.int8.values()) <= {"int4_32", "int4_64"} and report.tuning.converted == 2
    assert stored(result) < 0.2 * stored(before) and 0.05 < unseen_error(before, result) < 0.3
    (plan := tmp_path / "plan.json").write_text(report.to_json())
    assert optimize(before, precision="int4", plan=plan)[0] == result


def test_int4_has_no_portable_form():
    with pytest.raises(BadInput, match="--target ort-cpu"):
        quantize(mlp(), precision="int4", target="portable")
