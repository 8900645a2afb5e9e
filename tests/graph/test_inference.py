"""What is inferred is compared with what the runtime computes, at several sizes."""

import numpy as np
import onnx
import pytest

from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.graph.shapes import formulas
from onnxopt.graph.values import dims, elements, static_dim
from tests.kit import feed_for, model, rewrite, run, weights
from tests.rewrite.engine import abs_of_neg, drive

END = 2**63 - 1
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "v0": [0],
    "v1": [1],
    "v2": [2],
    "back": [-1],
    "end": [END],
    "yes": True,
}
DIMS = "s = Shape(x)  n = Gather(s, v0)  m = Gather(s, v1)"


def inferred(nodes, inputs="float[N,M,8] x", **parts):
    """The dims of y, and those of x. Every value of the graph must agree with the runtime."""
    proto = model(f"({inputs}) => (int64 done) {{ {nodes}  done = Size(y) }}", **{**CONSTANTS, **parts})
    loaded = load(Source(proto))
    values = [value for node in loaded.graph for value in node.outputs if value.name not in ("", "done")]
    probed = onnx.ModelProto.FromString(proto.SerializeToString())
    probed.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in values)
    for sizes in ({"N": 1, "M": 4}, {"N": 3, "M": 7}, {"N": 2, "M": 2}):
        feed = feed_for(proto, sizes)
        seen = dict(zip(dims(loaded.value("x")), feed["x"].shape, strict=True))
        for value, array in zip(values, run(probed, feed)[1:], strict=True):
            assert dims(value) is None or len(dims(value)) == array.ndim
            claims = [*zip(dims(value) or (), array.shape, strict=False)]
            for claim, truth in [*claims, *zip(elements(value) or (), array.flat, strict=False)]:
                assert claim is None or truth == (
                    claim if isinstance(claim, int) else seen.setdefault(claim, truth)
                )
    return dims(loaded.value("y")), dims(loaded.value("x"))


@pytest.mark.parametrize(
    ("nodes", "constants", "expected"),
    [
        ("y = Reshape(x, t)", {"t": [0, 0, -1, 2]}, lambda n, m: (n, m, 4, 2)),
        ("y = Reshape(x, t)", {"t": [-1, 4]}, lambda n, m: (2 * n * m, 4)),
        ("y = Flatten<axis=2>(x)", {}, lambda n, m: (n * m, 8)),
        ("y = Concat<axis=1>(x, x)", {}, lambda n, m: (n, 2 * m, 8)),
        ("y = Tile(x, t)", {"t": [3, 1, 2]}, lambda n, m: (3 * n, m, 16)),
        ("y = Pad(x, t)", {"t": [0, 1, 0, 0, 2, 0]}, lambda n, m: (n, m + 3, 8)),
        ("y = Slice(x, back, t, v1, back)", {"t": [-END]}, lambda n, m: (n, m, 8)),
        ("y = Slice(x, v0, end, v1, v2)", {}, lambda n, m: (n, (m + 1) // 2, 8)),
        ("y = Slice(x, t, v1, v2, back)", {"t": [-20]}, lambda n, m: (n, m, 0)),
        ("c = Concat<axis=1>(x, x)  y, z = Split<axis=1>(c)", {}, lambda n, m: (n, m, 8)),
        ('y = Resize(x, "", t)', {"t": [1.0, 2.0, 0.5]}, lambda n, m: (n, 2 * m, 4)),
        ('y = Resize(x, "", t)', {"t": [[1.0, 3.0, 1.0]]}, lambda n, m: (n, 3 * m, 8)),
        ("t = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, t)", {}, lambda n, m: (n, m, m)),
        (
            f"{DIMS}  p = Mul(n, m)  t = Concat<axis=0>(p, back)  y = Reshape(x, t)",
            {},
            lambda n, m: (n * m, 8),
        ),
        (f"{DIMS}  p = Add(m, m)  q = Div(p, v2)  y = ConstantOfShape(q)", {}, lambda n, m: (m,)),
        (f"{DIMS}  k = Squeeze(m)  y = Range(zero, k, one)", {}, lambda n, m: (m,)),
        (f"{DIMS}  p = Slice(t, v0, m)  y = Add(x, p)", {"t": weights(9, 8)}, lambda n, m: (n, m, 8)),
        (
            f"{DIMS}  t = Concat<axis=0>(n, back)  e = Equal(t, back)  u = Where(e, v1, t)  y = Expand(w, u)",
            {"w": weights(1, 5)},
            lambda n, m: (n, 5),
        ),
    ],
)
def test_dims_are_expressions(nodes, constants, expected):
    result, (n, m, _) = inferred(nodes, **constants)
    assert result == expected(n, m)


def test_windows():
    nodes = "c = Conv<strides=[2], pads=[1,1]>(x, w)  p = MaxPool<kernel_shape=[3], pads=[1,1]>(c)  y = ConvTranspose<strides=[2]>(p, v)"
    result, (n, _, m) = inferred(nodes, "float[N,2,M] x", w=weights(3, 2, 3), v=weights(3, 4, 2))
    assert result == (n, 4, (m + 1) // 2 * 2)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Slice(x, v0, v2, v1)",
        "y = Slice(x, v1, end, v1)",
        "y = Slice(x, back, end, v1, back)",
        f"{DIMS}  d = Sub(n, m)  h = Div(d, v2)  y = Slice(x, h, end, v1)",
    ],
)
def test_clamped_slices_get_a_size_of_their_own(nodes):
    result, (n, m, _) = inferred(nodes)
    assert result[0] == n
    assert result[1] not in (m - 1, 2)


def test_dims_of_one_name_are_not_taken_to_be_equal():
    result, (n, m) = inferred("t = Transpose(x)  y = Add(x, t)", "float[N,N] x")
    assert n != m
    assert result[0] not in (n, m)


LOOP = """y, rows = Loop(two, yes, x) <body = b (int64 i, bool go, float[] acc) => (bool more, float[] next, float[] row) {{
    more = Identity(go)  next = {}  row = ReduceMax<axes=[0,1], keepdims=0>(acc) }}>"""


def test_a_loop_state_keeps_the_dims_that_a_trip_keeps():
    result, source = inferred(LOOP.format("Tanh(acc)"))
    assert result == source
    grown, (n, m, _) = inferred(LOOP.format("Concat<axis=1>(acc, x)"))
    assert (grown[0], grown[2]) == (n, 8)
    assert grown[1] not in (m, 2 * m)


def test_a_loop_stacks_its_rows():
    assert inferred(LOOP.format("Tanh(acc)").replace("y, rows", "last, y"))[0] == (2, 8)


def test_scan():
    nodes = """total, y = Scan(zeros, x) <num_scan_inputs=1, scan_input_axes=[2], scan_output_axes=[-1],
        body = b (float[] sum, float[] row) => (float[] next, float[] seen) { next = Sin(sum)  seen = Add(next, row) }>"""
    result, (_, _, m) = inferred(nodes, "float[N,8,M] x", zeros=weights(1, 8))
    assert result[1:] == (8, m)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("y = com.microsoft.FastGelu(x)", ["N", "M", 8]),
        ('a, "", "", y = com.microsoft.SkipLayerNormalization(x, x, g)', ["N", "M", 8]),
        ("y = com.microsoft.FusedMatMul<transB=1>(x, w)", ["N", "M", 6]),
        ("y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)", ["N", "M", 8]),
        ("y = com.microsoft.Attention<num_heads=2>(x, qkv, b)", ["N", "M", 4]),
    ],
)
def test_value_info_follows_the_runtimes_own_ops(call, expected):
    parts = {
        "domains": {"com.microsoft": 1},
        "g": weights(8),
        "w": weights(6, 8),
        "qkv": weights(8, 12),
        "b": weights(12),
    }
    inferred(call, **parts)
    proto = model(f"(float[N,M,8] x) => (float[] z) {{ {call}  z = Sin(y) }}", **parts)
    (info,) = (info for info in rewrite(proto, target="portable").proto.graph.value_info if info.name == "y")
    assert [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim] == expected


def test_a_malformed_runtime_op_has_unknown_dims():
    text = "(float[N,M,8] x) => (float[] z) { y = com.microsoft.GroupQueryAttention(x)  z = Sin(y) }"
    assert not isinstance(dims(load(Source(model(text, domains={"com.microsoft": 1}))).value("y"))[-1], int)


def test_numbers_that_overflow_are_left_to_the_runtime():
    result, _ = inferred(
        "c = Cast<to=6>(big)  y = Mul(half, half)", big=[2**40 + 3], half=np.int32([2**16 + 1])
    )
    assert result == (1,)


@pytest.mark.parametrize(
    ("call", "constants"),
    [
        ('Einsum<equation="...ij,...kj->...ik">(w, x)', {"w": weights(1, 3, 8)}),
        ('Einsum<equation="bij,bij->bij">(w, x)', {"w": weights(1, 1, 8)}),
        ('Einsum<equation="bij,cij->bci">(x, x)', {}),
        (
            'ConvTranspose<auto_pad="SAME_UPPER", strides=[2], output_padding=[1]>(v, w)',
            {"v": weights(1, 1, 5), "w": weights(1, 1, 4)},
        ),
        ("Squeeze(w, none)", {"w": weights(3, 1, 2), "none": np.zeros(0, np.int64)}),
    ],
)
def test_the_runtime_is_believed_where_onnx_infers_otherwise(call, constants):
    inferred(f"y = {call}", **constants)


def test_an_einsum_keeps_its_dims():
    result, (n, m, _) = inferred('y = Einsum<equation="...ij,...kj->...ik">(x, x)')
    assert result == (n, m, m)


@pytest.mark.parametrize("error", [AssertionError, AttributeError, RuntimeError])
def test_a_failure_of_inference_only_leaves_dims_unknown(monkeypatch, error):
    def fail(*_):
        raise error

    for name in ("by_schema", "by_formula", "computed_contents"):
        monkeypatch.setattr(f"onnxopt.graph.shapes.inference.{name}", fail)
    monkeypatch.setattr("onnxopt.graph.shapes.control._common", fail)
    proto = model(
        f"(float[N,M,8] x) => (float[] z) {{ {LOOP.format('Tanh(acc)')}  z = Sin(y) }}", **CONSTANTS
    )
    loaded = load(Source(proto))
    body = loaded.value("y").producer().attributes["body"].value
    assert dims(loaded.value("y")) is dims(body.inputs[2]) is None


def test_a_formula_that_raises_is_recorded_as_a_fault(monkeypatch):
    monkeypatch.setitem(formulas._FORMULAS, "Sin", lambda *_: 1 / 0)
    after = drive("(float[2] x) => (float[2] y) { s = Sin(x)  n = Neg(s)  y = Abs(n) }", abs_of_neg)
    (fault,) = after.journal.faults.values()
    assert (after.ops, fault.rule, fault.node) == (["Sin", "Abs"], "shape_inference", "s")
    assert "ZeroDivisionError" in fault.reason


@pytest.mark.parametrize("norm", ["SimplifiedLayerNormalization", "LayerNormalization"])
def test_a_norm_of_the_runtime_has_the_type_of_its_scale(norm):
    text = f"(float[N,8] x) => (float[N,8] y) {{ n = {norm}(x, gain)  y = Cast<to=1>(n) }}"
    loaded = load(Source(model(text, opset=13, gain=weights(8).astype(np.float16))))
    assert loaded.value("n").dtype.name == "FLOAT16"


@pytest.mark.parametrize(
    ("node", "dtype", "last"),
    [
        ("y = com.microsoft.MatMulBnb4<K=8, N=4, transB=0>(x, b, b)", "FLOAT", 8),
        ("y = com.microsoft.MatMulBnb4<K=8, N=4>(x, b, b)", "FLOAT", 4),
        (
            "a, y = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(x, x, x, b, b)",
            "INT8",
            None,
        ),
    ],
)
def test_results_of_the_runtimes_own_ops(node, dtype, last):
    text = f"(float[N,M,8] x) => (int64 done) {{ {node}  done = Size(y) }}"
    y = load(Source(model(text, domains={"com.microsoft": 1}, b=np.zeros(4, np.int8)))).value("y")
    assert (y.dtype.name, static_dim(y, -1)) == (dtype, last)


def test_a_computed_entry_that_could_be_zero_is_not_the_size_of_a_full_tensor():
    result, (n, _, _) = inferred(f"{DIMS}  t = Concat<axis=0>(n, back)  y = Reshape(w, t)", w=weights(4, 6))
    assert result[0] != n
