"""Conversions that give up the results at some positions of a sequence, so that rules can skip them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir import Graph, Value

from onnxopt.analysis.batch import is_layer
from onnxopt.analysis.equal_axes import specialize
from onnxopt.analysis.lanes import lanes
from onnxopt.analysis.sizes import known_dims
from onnxopt.check.probes import probed_value
from onnxopt.errors import BadInput, unknown_name
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind, subgraphs, upstream
from onnxopt.graph.shapes.inference import infer
from onnxopt.graph.slicing import TO_THE_END
from onnxopt.graph.values import is_constant, is_float, is_tensor, name_of, rank, readers, set_dims
from onnxopt.interface.conversion import Conversion, substitute_output
from onnxopt.options import Options
from onnxopt.rewrite.builder import Builder, Context
from onnxopt.runtime.process import Feed

_OLDEST_OPSET = 11


class ZeroPadding(Conversion):
    """`--zero-padding MASK`: each float output [row, token, …] is 0 wherever the mask is."""

    name = "zero_padding"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._mask, self._outputs = options.zero_padding or "", list[str]()

    def convert(self, model: Model) -> str:
        inputs = {name_of(value): value for value in model.required_inputs}
        if (mask := inputs.get(self._mask)) is None:
            raise unknown_name("input", self._mask, inputs)
        if rank(mask) != 2 or mask.dtype == ir.DataType.STRING:
            raise BadInput(f"--zero-padding takes a mask of [row, token], and {self._mask!r} is none.")
        if model.opset < _OLDEST_OPSET:
            raise BadInput(f"--zero-padding needs opset {_OLDEST_OPSET}. Add --opset {_OLDEST_OPSET}.")
        if not (outputs := self._by_token(model, mask)):
            raise BadInput(
                f"--zero-padding finds no float output with a value for each token of {self._mask!r}. Leave "
                "it out: where the outputs do not depend on the padding, it is skipped unasked."
            )

        def zeroed(g: Builder, value: Value) -> Value:
            is_real = g.op("Cast", mask, to=ir.DataType.BOOL)
            if inner_axes := range(2, _rank(value)):
                is_real = g.op("Unsqueeze", is_real, axes=inner_axes)
            return g.op("Where", is_real, value, 0.0)

        self._outputs = list(map(name_of, outputs))
        for value in outputs:
            _extend(self.options, model, model.graph, value, zeroed)
        return f"0 where {self._mask} is: {', '.join(self._outputs)}"

    @property
    def caveat(self) -> str:
        return f"As asked, {', '.join(self._outputs)} now holds 0 wherever {self._mask} is 0."

    def _by_token(self, model: Model, mask: Value) -> list[Value]:
        """The float outputs whose second axis is the mask's, by proof or by its declared name."""
        g = _builder(self.options, model, model.graph)
        copies = specialize(g).copies
        g.release()

        def tokens(value: Value) -> set[object]:
            declared = list(value.shape or ())[1:2]
            names = (dim.value for dim in declared if isinstance(dim, ir.SymbolicDim) and dim.value)
            return {*known_dims(copies.get(value))[1:2], *names}

        def is_by_token(value: Value) -> bool:
            common, rows = tokens(value) & tokens(mask), known_dims(copies.get(value))[:1]
            # The mask would broadcast a single row, and a static length may equal a width by chance.
            if not common or rows == (1,) != known_dims(mask)[:1]:
                return False
            return not (all(isinstance(dim, int) for dim in common) and _holds_channels(value, 1))

        computed = (v for v in dict.fromkeys(model.graph.outputs) if v.producer() is not None and is_float(v))
        return list(filter(is_by_token, computed))

    def expected(self, feed: Feed, outputs: Feed) -> Feed:
        def zeroed(data: np.typing.NDArray[np.floating]) -> object:
            is_real = np.expand_dims(np.asarray(feed[self._mask]) != 0, tuple(range(2, data.ndim)))
            return np.where(is_real, data, data.dtype.type(0))

        return outputs | {name: zeroed(outputs[name]) for name in self._outputs if name in outputs}


class LastPosition(Conversion):
    """`--last-position OUTPUT`: an output [row, token, …] keeps its last token, as [row, 1, …]."""

    name = "last_position"

    def convert(self, model: Model) -> str:
        outputs = {name_of(value): value for value in model.graph.outputs}
        for name in (names := dict.fromkeys(self.options.last_position)):
            if (value := outputs.get(name)) is None:
                raise unknown_name("output", name, outputs)
            if not is_tensor(value) or _rank(value) < 2 or value.producer() is None:
                raise BadInput(
                    f"--last-position takes a computed output [row, token, …], and {name!r} is none."
                )
            self._cut(model, model.graph, value)
        return f"only the last position of {', '.join(names)}"

    @property
    def caveat(self) -> str:
        return f"As asked, {', '.join(self.options.last_position)} now holds the last position only."

    def _cut(self, model: Model, graph: Graph, value: Value) -> None:
        """A merged decoder computes its logits in an If, and no rule moves a Slice into one."""
        node, declared = value.producer(), value.shape
        if node is not None and kind(node) == "If" and not readers(value):
            for branch in subgraphs(node):
                self._cut(model, branch, _own_output(model, branch, node.outputs.index(value)))
            set_dims(value, None)
            infer(node)
        else:
            value = _extend(self.options, model, graph, value, _last_token)
        if declared is not None:
            value.shape = ir.Shape([declared[0], 1, *declared[2:]])

    def expected(self, feed: Feed, outputs: Feed) -> Feed:
        names = [name for name in outputs if probed_value(name) in self.options.last_position]
        return outputs | {name: outputs[name][:, -1:] for name in names}


def _holds_channels(value: Value, axis: int) -> bool:
    """Whether the axis can be followed back to the weights of a layer or the columns of a table."""
    pending, seen = [(value, axis)], set()
    while pending:
        value, axis = pending.pop()
        if (node := value.producer()) is None or (value, axis) in seen:
            continue
        seen.add((value, axis))
        for source, at in zip(node.inputs, lanes(node, axis, node.outputs.index(value)) or (), strict=False):
            if source is None or at is None:
                continue
            if is_constant(source) and (is_layer(node) or (kind(node) == "Gather" and is_float(source))):
                return True
            pending.append((source, at))
    return False


def _own_output(model: Model, graph: Graph, index: int) -> Value:
    """The graph's output in this place. If it stands in another place too, an Identity takes this one."""
    value = graph.outputs[index]
    if list(graph.outputs).count(value) == 1:
        return value
    copy = ir.Node("", "Identity", [value], version=model.opset)
    copy.name = model.node_names.claim(f"{value.name}/Identity")
    result = graph.outputs[index] = copy.outputs[0]
    result.name, result.shape = model.value_names.claim(f"{value.name}_copy"), value.shape
    graph.append(copy)
    infer(copy)
    return result


def _last_token(g: Builder, value: Value) -> Value:
    return g.op("Slice", value, starts=[-1], ends=[TO_THE_END], axes=[1])


def _rank(value: Value) -> int:
    return rank(value) or len(value.shape or ())


def _builder(options: Options, model: Model, graph: Graph) -> Builder:
    return Builder(Context(model, options, lambda _: None), graph, None)


def _extend(
    options: Options, model: Model, graph: Graph, output: Value, compute: Callable[[Builder, Value], Value]
) -> Value:
    """Put what `compute` makes of an output in its place, and return that."""
    result = compute(_builder(options, model, graph), output)
    for node in upstream([result], lambda node: node.graph is None):
        node.name = model.node_names.claim(f"{output.name}/{node.op_type}")
        for value in (*filter(None, node.inputs), *node.outputs):
            value.name = value.name or model.value_names.claim(f"{node.name}:value")
            if value.graph is None and value.const_value is not None:
                graph.register_initializer(value)
        graph.append(node)
    substitute_output(graph, output, result, model.value_names.claim(f"{output.name}_whole"))
    return result
