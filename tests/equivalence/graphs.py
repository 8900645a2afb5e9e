"""Hypothesis strategies that grow a graph op by op, from the ops that a family of rules looks for."""

import math

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests import kit

SPECIAL = [0.0, 1.0, -1.0, 0.5, 2.0, 3.0, 6.0, 1 / 6]


class Grower:
    """Knows each value's shape for one feed. At other sizes the graph may not run, which does no harm."""

    def __init__(self, draw, shape, dtype, opset):
        self.draw, self.dtype, self.opset = draw, dtype, opset
        self.nodes, self.constants, self.shapes, self.last = [], [], {"x": tuple(shape)}, "x"

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def number(self, low, high):
        return self.draw(st.integers(low, high))

    def axis(self, x):
        return self.number(-len(self.shapes[x]), len(self.shapes[x]) - 1)

    def constant(self, data, dtype=None):
        self.constants.append(
            numpy_helper.from_array(np.asarray(data, dtype or self.dtype), f"k{len(self.constants)}")
        )
        return self.constants[-1].name

    def ints(self, data):
        return self.constant(data, np.int64)

    def weights(self, *shape):
        return self.constant(kit.weights(*shape, seed=len(self.constants)))

    def add(self, op_type, *inputs, outputs=1, **operands):
        """Each keyword becomes an attribute or an input, as the opset wants. Returns the first result."""
        schema = onnx.defs.get_schema(op_type, self.opset)
        names, given = [formal.name for formal in schema.inputs], list(inputs)
        for name in [name for name in names if name in operands]:
            given += [""] * (names.index(name) - len(given))
            data = operands.pop(name)
            given.append(self.constant(data) if name in ("min", "max") else self.ints(data))
        results = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, given, results, **operands))
        described = onnx.shape_inference.infer_shapes(
            self.model(self.shapes["x"], []), data_prop=True
        ).graph.value_info
        for info in described:
            dims = info.type.tensor_type.shape.dim
            is_ours = info.type.tensor_type.elem_type == helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
            if (
                info.name in results
                and is_ours
                and dims
                and all(dim.dim_value > 0 for dim in dims)
                and math.prod(dim.dim_value for dim in dims) < 20_000
            ):
                self.last = info.name
                self.shapes[info.name] = tuple(dim.dim_value for dim in dims)
        return results[0]

    def model(self, dims, outputs):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        results = [
            helper.make_tensor_value_info(name, element, [None] * len(self.shapes[name])) for name in outputs
        ]
        graph = helper.make_graph(
            self.nodes, "grown", [helper.make_tensor_value_info("x", element, dims)], results, self.constants
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])


def arithmetic(g, x):
    shape, axis = g.shapes[x], g.axis(x)
    along = (shape[axis], *[1] * (len(shape) - 1 - axis % len(shape)))
    op_type = g.one_of("Add", "Mul", "Sub", "Div", "Max", "Min")
    other = (
        g.constant(g.one_of(*SPECIAL[op_type == "Div" :]))
        if g.number(0, 1)
        else g.constant(2 + kit.weights(*along))
    )
    g.add(op_type, *([x, other] if op_type == "Div" else g.draw(st.permutations([x, other]))))


def join(g, x):
    other = g.one_of(*(name for name, shape in g.shapes.items() if shape == g.shapes[x]))
    g.add("Concat", x, other, axis=g.axis(x)) if g.number(0, 3) == 0 else g.add(
        g.one_of("Add", "Mul", "Sub"), x, other
    )


def activation(g, x):
    op_type = g.one_of(
        "Relu", "Clip", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Neg", "Abs", "Identity"
    )
    g.add(
        op_type,
        x,
        **{name: g.one_of(*SPECIAL) for name in ("min", "max") if op_type == "Clip" and g.number(0, 3)},
    )


def batchnorm(g, x):
    if len(g.shapes[x]) > 1:
        g.add("BatchNormalization", x, *map(g.constant, kit.batchnorm(g.shapes[x][1]).values()))


def conv(g, x):
    if (axes := len(g.shapes[x]) - 2) > 0:
        channels, kernel = g.shapes[x][1], [g.number(1, 3)] * axes
        group = g.one_of(1, 1, channels)
        outputs, pads = (
            group * g.one_of(1, 2, 16 if group == 1 else 1),
            [g.number(0, k - 1) for k in kernel * 2],
        )
        op_type = g.one_of("Conv", "Conv", "Conv", "ConvTranspose")
        shape = (outputs, channels // group) if op_type == "Conv" else (channels, outputs // group)
        bias = [g.weights(outputs)] * g.number(0, 1)
        g.add(
            op_type,
            x,
            g.weights(*shape, *kernel),
            *bias,
            group=group,
            pads=pads,
            strides=[g.one_of(1, 1, 2)] * axes,
        )


def pool(g, x):
    if (axes := len(g.shapes[x]) - 2) > 0:
        op_type = g.one_of("MaxPool", "AveragePool", "GlobalAveragePool")
        window = {"kernel_shape": [2] * axes, "pads": [g.number(0, 1) for _ in range(2 * axes)]}
        g.add(op_type, x, **({} if op_type.startswith("Global") else window))


def pad(g, x):
    rank = len(g.shapes[x])
    g.add(
        "Pad",
        x,
        pads=[g.number(0, 1) * (axis % rank > 1 or g.number(0, 5) == 0) for axis in range(2 * rank)],
        mode=g.one_of("constant", "constant", "edge"),
    )


def matmul(g, x):
    g.add("MatMul", x, g.weights(g.shapes[x][-1], g.number(1, 4)))


def transpose(g, x):
    rank = len(g.shapes[x])
    usual = [[0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]] if rank > 2 else []
    g.add("Transpose", x, perm=g.one_of(*usual, g.draw(st.permutations(range(rank)))))


def reshape(g, x):
    shape, axis = g.shapes[x], g.axis(x) % len(g.shapes[x])
    match g.number(0, 4):
        case 0:
            g.add("Reshape", x, shape=[*[0] * axis, -1, *shape[axis + 2 :]])
        case 1:
            g.add("Flatten", x, axis=axis)
        case 2 if len(shape) < 5:
            g.add("Unsqueeze", x, axes=[axis])
        case 3 if shape[axis] == 1 and len(shape) > 1:
            g.add("Squeeze", x, axes=[axis])
        case _:
            source = g.one_of(
                *(name for name, other in g.shapes.items() if math.prod(other) == math.prod(shape))
            )
            size = g.add(
                "Gather",
                g.add("Shape", source),
                g.ints(g.draw(st.permutations(range(len(g.shapes[source]))))),
            )
            g.add("Reshape", x, size)


def pick(g, x):
    axis = g.axis(x)
    length = g.shapes[x][axis]
    match g.number(0, 3):
        case 0:
            g.add("Gather", x, g.ints(g.one_of(0, -1, [0], list(range(length)), [length - 1, 0])), axis=axis)
        case 1 if length > 1:
            g.add("Split", x, outputs=2, axis=axis, split=[1, length - 1])
        case _:
            steps = {"steps": [g.one_of(1, 1, 2, -1)]} if g.opset >= 10 else {}
            g.add(
                "Slice",
                x,
                starts=[g.number(-2, 2)],
                ends=[g.one_of(-1, 2, length, 2**62, -(2**62))],
                axes=[axis],
                **steps,
            )


def spread(g, x):
    counts = [g.one_of(1, 1, 2) for _ in g.shapes[x]]
    if g.number(0, 1):
        g.add("Tile", x, g.ints(counts))
    else:
        g.add(
            "Expand",
            x,
            g.ints([count if size == 1 else 1 for count, size in zip(counts, g.shapes[x], strict=True)]),
        )


def reduce(g, x):
    op_type = g.one_of("ReduceMean", "ReduceMax", "ReduceSum", "Softmax")
    g.add(
        op_type,
        x,
        **(
            {"axis": g.axis(x)} if op_type == "Softmax" else {"axes": [g.axis(x)], "keepdims": g.number(0, 1)}
        ),
    )


FAMILIES = {
    "fusion": [arithmetic, arithmetic, batchnorm, conv, conv, pad, pool, matmul, activation, join],
    "activation": [activation, activation, arithmetic, conv, pool, batchnorm, join],
    "layout": [transpose, transpose, conv, arithmetic, pad, pick, reduce, join, activation, spread],
    "views": [transpose, reshape, reshape, pick, pick, spread, join],
    "hoisting": [matmul, arithmetic, activation, reduce, join, pick, reshape],
}


@st.composite
def grown(draw, family):
    """A model, and sizes to run it at."""
    shape = draw(
        st.lists(st.integers(1, 5), min_size=2, max_size=4) | st.sampled_from([(2, 3, 5, 4), (2, 16, 4, 4)])
    )
    dtype = draw(st.sampled_from([np.float32] * 4 + [np.float64]))
    g = Grower(draw, shape, dtype, draw(st.sampled_from([17, 9, 11, 13, 18, 21, 23])))
    for step in draw(st.lists(st.sampled_from(FAMILIES[family]), min_size=2, max_size=9)):
        step(g, g.one_of(g.last, g.last, g.last, g.one_of(*g.shapes)))
    dims = [f"D{axis}" if draw(st.booleans()) else size for axis, size in enumerate(shape)]
    outputs = dict.fromkeys([g.last, *draw(st.lists(st.sampled_from(list(g.shapes)), max_size=1))])
    own = {f"D{axis}": size for axis, size in enumerate(shape)}
    return g.model(dims, outputs), [own, own | {"D0": 3, "D2": 7}, dict.fromkeys(own, 1), own | {"D0": 0}]
