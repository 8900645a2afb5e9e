"""ONNX Runtime's own kernels are the reference for what each of their ops means."""

import numpy as np
import onnx
import pytest

from tests.equivalence.properties import accepted, assert_equivalent
from tests.kit import check, feed_for, model, not_on_the_oldest_runtime, rewrite, weights

MICROSOFT = {"com.microsoft": 1}
LENGTHS = ({"N": 1, "S": 4, "P": 0}, {"N": 3, "S": 5, "P": 2}, {"N": 2, "S": 1, "P": 3})


def runtime_ops(proto):
    return [node.op_type for node in proto.graph.node if node.domain]


def expanded(text, **settings):
    after = check(text, domains=MICROSOFT, **settings)
    assert not runtime_ops(after.proto), after.reasons
    assert [each.domain for each in after.proto.opset_import] == [""]
    assert not after.journal.findings
    return after


def left(text, reason, **parts):
    after = rewrite(model(text, domains=MICROSOFT, **parts), target="portable")
    assert reason in after.reasons
    finding = after.journal.findings["target", "ops outside the standard"]
    (name,) = runtime_ops(after.proto)
    assert finding.is_headline and f"1 com.microsoft.{name}" in finding.text


def activation(name, parameters):
    return f'activation="{name}"' + (f", activation_params={parameters}" if parameters else "")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.2]), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_conv(name, parameters):
    text = f"""(float[N,3,6,6] x, float[N,4,6,6] z) => (float[N,4,6,6] y) {{
        y = com.microsoft.FusedConv<{activation(name, parameters)}, pads=[1,1,1,1]>(x, w, b, z) }}"""
    expanded(text, w=weights(4, 3, 3, 3), b=weights(4), becomes=["Conv", "Add", name], opset=10 + len(name))


@not_on_the_oldest_runtime("fuses no HardSwish")
def test_fused_conv_with_hard_swish():
    text = """(float[N,3,6] x) => (float[N,4,6] y) {
        y = com.microsoft.FusedConv<activation="HardSwish">(x, w) }"""
    expanded(text, w=weights(4, 3, 1), becomes=["Conv", "HardSwish"])


def test_an_unknown_activation_stays():
    text = '(float[N,3,6] x) => (float[N,4,6] y) { y = com.microsoft.FusedConv<activation="Odd">(x, w) }'
    left(text, "the activation Odd", w=weights(4, 3, 1))


@pytest.mark.parametrize(
    "setting",
    [
        '"Softplus"',
        '"Elu", activation_alpha=0.7',
        '"Selu", activation_alpha=1.1, activation_gamma=0.8',
        '"HardSigmoid", activation_alpha=0.3, activation_beta=0.6',
        '"ScaledTanh", activation_alpha=1.5, activation_beta=0.6',
        '"ParametricSoftplus", activation_alpha=1.5, activation_beta=0.6',
    ],
)
def test_fused_gemm(setting):
    text = f"""(float[N,3] x) => (float[N,4] y) {{
        y = com.microsoft.FusedGemm<transB=1, alpha=0.5, activation={setting}>(x, w, b) }}"""
    expanded(text, w=weights(4, 3), b=weights(4))


@pytest.mark.parametrize(
    ("a", "b", "settings"),
    [
        ("N,3,4", "N,5,4", "transB=1, alpha=0.5"),
        ("4,2,3,5", "5,2,3,6", "transBatchA=1, transBatchB=1"),
        ("5,2,4", "2,6,5", "transBatchA=1, transA=1, transB=1"),
        ("4", "4,5", "alpha=2.0"),
    ],
)
def test_fused_matmul(a, b, settings):
    result = ",".join("?" * len(a.split(",")))
    expanded(
        f"(float[{a}] a, float[{b}] b) => (float[{result}] y) {{ y = com.microsoft.FusedMatMul<{settings}>(a, b) }}"
    )


def test_a_transposed_product_with_a_vector_stays():
    left(
        "(float[4,5] a, float[4] b) => (float[5] y) { y = com.microsoft.FusedMatMul<transA=1>(a, b) }",
        "a vector",
    )


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(
    "call",
    ["Gelu(x)", "BiasGelu(x, b)", "FastGelu(x)", "FastGelu(x, b)", "QuickGelu(x)", "QuickGelu<alpha=1.0>(x)"],
)
def test_gelus(call, opset):
    after = expanded(
        f"(float[N,4] x) => (float[N,4] y) {{ y = com.microsoft.{call} }}", b=weights(4), opset=opset
    )
    assert ("Gelu" in after.ops) == (opset == 20 and "Quick" not in call)


def test_a_gelu_before_a_step_stays():
    left("(float[N,4] x) => (float[N,4] y) { g = com.microsoft.Gelu(x)  y = Floor(g) }", "round differently")


@pytest.mark.parametrize("opset", [12, 23])
@pytest.mark.parametrize("skip", ["N,3,4", "1,3,4"])
@pytest.mark.parametrize(
    "call",
    [
        "SkipLayerNormalization(x, s, g)",
        "SkipLayerNormalization<epsilon=0.1>(x, s, g, b, c)",
        "SkipSimplifiedLayerNormalization<epsilon=0.1>(x, s, g, c)",
    ],
)
def test_skip_norms(call, skip, opset):
    text = f"""(float[N,3,4] x, float[{skip}] s) => (float[N,3,4] y, float[N,3,4] sum) {{
        y, , , sum = com.microsoft.{call} }}"""
    after = expanded(text, opset=opset, ir=11, g=weights(4), b=weights(4, seed=1), c=weights(4, seed=2))
    assert after.ops[-1].endswith("Normalization") == (opset == 23)


def test_a_skip_that_may_be_larger_than_the_input_stays():
    text = """(float[1,3,4] x, float[N,3,4] s) => (float[1,3,4] y) {
        y = com.microsoft.SkipLayerNormalization(x, s, g) }"""
    left(text, "a larger batch", g=weights(4))


def test_an_op_whose_inputs_do_not_fit_stays():
    left("(float[N,4] x) => (float[N,4] y) { y = com.microsoft.BiasGelu(x, b) }", "do not fit", b=weights(3))


def test_a_skip_norm_whose_mean_is_read_stays():
    text = """(float[N,3,4] x) => (float[N,3,4] y, float[N,3,1] m) {
        y, m = com.microsoft.SkipLayerNormalization(x, x, g) }"""
    left(text, "its mean", g=weights(4))


@pytest.mark.parametrize(
    "call",
    ["y, r = SimplifiedLayerNormalization<axis=1>(x, g)", "y, , r = LayerNormalization<axis=-2>(x, g, g)"],
)
def test_the_runtimes_norms_in_the_default_domain(call):
    before = model(
        f"(float[N,3,4] x) => (float[N,3,4] y, float[N,1,1] r) {{ {call} }}", opset=14, g=weights(3, 4)
    )
    # ONNX's checker rejects the original, so `check` could make no mutants of it.
    trials = accepted(before, [feed_for(before, {"N": n}, seed=n) for n in (1, 3)])
    assert len(trials) == 2
    onnx.checker.check_model(assert_equivalent(before, trials, target="portable").proto, full_check=True)


@pytest.mark.parametrize(
    "inputs", ["ids, , words, places, , g, b", "ids, parts, words, places, kinds, g, b, mask, positions"]
)
def test_embed_layer_norm(inputs):
    text = f"""(int32[N,3] ids, int32[N,3] parts, int32[N,3] mask, int32[1,3] positions)
        => (float[N,3,4] y, int32[N] lengths, float[N,3,4] sum) {{
        y, lengths, sum = com.microsoft.EmbedLayerNormalization<epsilon=0.01>({inputs}) }}"""
    feed = {"ids": [[1, 5, 2]] * 3, "parts": [[0, 1, 1]] * 3, "positions": [[2, 0, 4]]}
    tables = {"words": weights(6, 4), "places": weights(5, 4), "kinds": weights(2, 4)}
    sizes = [feed | {"mask": [[1, 1, 0], [0, 1, 1], [1, 0, 1]]}]
    expanded(text, sizes=sizes, g=weights(4), b=weights(4, seed=1), **tables)


ANGLES = {"cos": weights(9, 2), "sin": weights(9, 2, seed=1)}


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "positions", "settings"),
    [
        ("2,3,8", "2,3", ""),
        ("2,3,12", "1", ", num_heads=2, rotary_embedding_dim=4"),
        ("2,5,3,4", "1", ""),
        ("2,5,3,6", "2,3", ", num_heads=5, rotary_embedding_dim=4"),
    ],
)
def test_rotary_embedding(shape, positions, settings, interleaved):
    text = f"""(float[{shape}] x, int64[{positions}] at) => (float[{shape}] y) {{
        y = com.microsoft.RotaryEmbedding<interleaved={interleaved}{settings}>(x, at, cos, sin) }}"""
    expanded(text, sizes=[{"at": [4] if positions == "1" else [[0, 1, 2], [7, 3, 3]]}], **ANGLES)


@pytest.mark.parametrize(
    ("shape", "settings", "reason"),
    [
        ("2,3,8", "is_packed_batching=1", "packed"),
        ("2,3,W", "interleaved=0", "is not known"),
        ("2,3,12", "num_heads=2", "do not fit"),
    ],
)
def test_a_rotary_embedding_that_stays(shape, settings, reason):
    text = f"""(float[{shape}] x, int64[2,3] at) => (float[{shape}] y) {{
        y = com.microsoft.RotaryEmbedding<{settings}>(x, at, cos, sin) }}"""
    left(text, reason, **ANGLES)


# For two rows of four keys. Rows that are masked wholly, or on the left, are among them.
MASKS = {
    "ends": ("N", [3, 0]),
    "ends and starts": ("M", [4, 3, 2, 0]),
    "keys": ("N,T", [[0, 0, 1, 1], [1, 2, 0, -1]]),
    "one column": ("N,1", [[0], [1]]),
    "pairs": ("N,S,T", [[[1, 0, 1, 1], [0, 1, 0, 0]], [[0, 0, 0, 0], [1, 1, 1, 0]]]),
}


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_a_mask_and_a_past(mask, is_causal):
    shape, numbers = MASKS[mask]
    text = f"""(float[N,S,4] x, int32[{shape}] mask, float[2,N,2,P,3] past)
        => (float[N,S,6] y, float[2,N,2,?,3] present) {{
        y, present = com.microsoft.Attention<num_heads=2, unidirectional={is_causal}, mask_filter_value=-3.0>
            (x, w, b, mask, past) }}"""
    sizes = [{"N": 2, "S": 2, "P": 2, "T": 4, "mask": numbers}]
    expanded(text, sizes=sizes, w=weights(4, 18), b=weights(18))


def test_attention_with_other_widths_and_a_scale():
    text = """(float[N,S,4] x, float[1,2,S,S] extra) => (float[N,S,2] y) {
        y = com.microsoft.Attention<num_heads=2, qkv_hidden_sizes=[6,6,2], scale=0.7, unidirectional=1>
            (x, w, b, , , extra) }"""
    expanded(text, sizes=LENGTHS, opset=11, w=weights(4, 14), b=weights(14))


@pytest.mark.parametrize(
    ("weight", "setting", "reason"),
    [
        ("4,12", "do_rotary=1", "do_rotary"),
        ("4,12", "past_present_share_buffer=1", "in place"),
        ("4,W", "scale=1.0", "not known"),
    ],
)
def test_an_attention_that_stays(weight, setting, reason):
    text = f"""(float[N,S,4] x, float[{weight}] w) => (float[N,S,4] y) {{
        y = com.microsoft.Attention<num_heads=2, {setting}>(x, w) }}"""
    left(text, reason)


@pytest.mark.parametrize("is_causal", [0, 1])
def test_multi_head_attention_with_a_past(is_causal):
    text = f"""(float[N,S,6] q, float[N,S,6] k, float[N,S,6] v, float[N,2,P,3] pk, float[N,2,P,3] pv)
        => (float[N,S,6] y, float[N,2,?,3] keys, float[N,2,?,3] values) {{
        y, keys, values = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional={is_causal}>
            (q, k, v, b, , , pk, pv) }}"""
    expanded(text, sizes=LENGTHS, b=weights(18))


@pytest.mark.parametrize(
    ("k", "v", "width"), [("N,T,6", "N,T,4", 4), ("N,2,T,3", "N,2,T,3", 6)], ids=["joined", "split"]
)
@pytest.mark.parametrize("is_causal", [0, 1])
def test_multi_head_attention_to_another_sequence(k, v, width, is_causal):
    text = f"""(float[N,S,6] q, float[{k}] k, float[{v}] v, int32[N,T] mask, float[N,2,S,T] extra)
        => (float[N,S,{width}] y) {{
        y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional={is_causal}, mask_filter_value=-2.0>
            (q, k, v, b, mask, extra) }}"""
    expanded(text, sizes=[{"S": 2, "T": 4}, {"S": 5, "T": 3}], b=weights(12 + width))


@not_on_the_oldest_runtime("has no scores to give")
def test_multi_head_attention_gives_its_scores():
    text = """(float[N,S,6] q, int32[N,S] mask) => (float[N,S,6] y, float[N,2,S,S] scores) {
        y, k, v, scores = com.microsoft.MultiHeadAttention<num_heads=2, mask_filter_value=-2.0>(q, q, q, , mask) }"""
    expanded(text, sizes=LENGTHS)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [("q", "packed"), ("q, q, q, , , , p, p", "ignores the cache"), ("q, q, q, , , , p, p, n", "in place")],
)
def test_a_multi_head_attention_that_stays(inputs, reason):
    text = f"""(float[N,S,6] q, float[N,2,P,3] p, int32[1] n) => (float[N,S,6] y) {{
        y = com.microsoft.MultiHeadAttention<num_heads=2>({inputs}) }}"""
    left(text, reason)


def test_ops_inside_a_subgraph_are_expanded():
    text = """(float[N,4] x, bool c) => (float[N,4] y) { y = If(c) <
        then_branch = a () => (float[N,4] p) { p = com.microsoft.QuickGelu(x) },
        else_branch = b () => (float[N,4] q) { q = Neg(x) }> }"""
    expanded(text, sizes=[{"c": True}])


def test_the_default_target_keeps_them():
    text = "(float[N,4] x) => (float[N,4] y) { y = com.microsoft.Gelu(x) }"
    after = check(text, domains=MICROSOFT, options={"target": "ort-cpu"}, becomes=["Gelu"])
    assert not after.journal.findings


def test_without_a_measurement_the_default_target_writes_fused_activations_only():
    text = """(float[N,4,4] x) => (float[N,4,4] y) {
        c = Conv(x, w)  r = Relu(c)  s = Sigmoid(r)  q = Mul(r, s)
        k = Transpose<perm=[0,2,1]>(q)  scores = MatMul(q, k)  p = Softmax(scores)  a = MatMul(p, q)
        sum = Add(a, x)  y = LayerNormalization(sum, g) }"""
    after = check(text, options={"target": "ort-cpu"}, w=weights(4, 4, 1), g=np.ones(4, np.float32))
    assert runtime_ops(after.proto) == ["FusedConv"]
