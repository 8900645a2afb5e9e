"""A connected set of ops that can change their layout together, and what its boundary needs if they do."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.views import Perm, View, axes_of, inverse, view_of
from onnxopt.graph.nodes import first_input, kind, upstream
from onnxopt.graph.ops import DEQUANTIZE
from onnxopt.graph.values import is_constant, is_pinned, rank, readers
from onnxopt.rules.layout.ops import data_inputs, obstacle, result_perm


def is_weight(value: Value) -> bool:
    """Whether the value is stored in the file, plain or quantized, and can be stored in any layout."""
    node = value.producer()
    if node is None or kind(node) not in DEQUANTIZE:
        return is_constant(value)
    return is_constant(node.inputs[0]) and obstacle(node, tuple(range(rank(value) or 0))) is None


@dataclass(frozen=True)
class Cluster:
    """A connected set of nodes. Once it is converted, each reads Transpose(x, perm) in place of x."""

    graph: Graph
    perm: Perm
    # An ordered set, producers first.
    nodes: dict[Node, None]

    def only(self, nodes: Iterable[Node]) -> Cluster:
        wanted = set(nodes)
        return Cluster(self.graph, self.perm, {node: None for node in self.nodes if node in wanted})

    def after_conversion(self, view: View) -> View:
        """The same view, of what stands for its source afterwards."""
        node = view.source.producer()
        if node is None or node not in self.nodes:
            return view
        place = inverse(result_perm(node, self.perm))
        return View(view.source, tuple(None if axis is None else place[axis] for axis in view.axes))

    @functools.cached_property
    def entries(self) -> dict[Value, View]:
        """What each value that the nodes read must become. Weights, and single numbers, need no node."""
        found = {}
        for value in (value for node in self.nodes for value in data_inputs(node) if not is_weight(value)):
            view = view_of(value)[0]
            if any(axis is not None for axis in view.axes) or rank(value) == len(self.perm):
                view = view.broadcast(len(self.perm)).then(self.perm)
            found[value] = self.after_conversion(view)
        return found

    @functools.cached_property
    def _results(self) -> dict[Value, View]:
        """The nodes' outputs, and all views of them."""
        found = {}
        pending = [(value, View.whole(value)) for node in self.nodes for value in node.outputs]
        while pending:
            value, view = pending.pop()
            found[value] = view
            for reader in readers(value):
                axes = axes_of(reader) if reader.graph is self.graph else None
                if axes is not None and first_input(reader) is value:
                    pending.append((reader.outputs[0], view.then(axes)))
        return found

    @functools.cached_property
    def exits(self) -> dict[Value, View]:
        """How to give the rest of the graph each value that it needs from the cluster."""

        def is_inner(reader: Node, value: Value) -> bool:
            if reader in self.nodes:
                return reader.inputs.count(value) == data_inputs(reader).count(value)
            return reader.outputs[0] in self._results and first_input(reader) is value

        return {
            value: self.after_conversion(view)
            for value, view in self._results.items()
            if is_pinned(value) or not all(is_inner(reader, value) for reader in readers(value))
        }

    @functools.cached_property
    def vanishing(self) -> dict[Node, None]:
        """The Transposes, and other views, that the conversion removes."""
        gone = dict.fromkeys(
            node for value in self._results if (node := value.producer()) and node not in self.nodes
        )
        chains = [view_of(value)[1] for value in self.entries]
        for depth in range(max(map(len, chains), default=0)):
            for node in dict.fromkeys(chain[depth] for chain in chains if depth < len(chain)):
                result = node.outputs[0]
                if not is_pinned(result) and all(r in self.nodes or r in gone for r in readers(result)):
                    gone[node] = None
        return gone


def grow(graph: Graph, seed: Value, perm: Perm, known: dict[Value, Cluster | None]) -> Cluster | None:
    """Everything that is joined to the value by ops that can take the layout.

    `known` gathers the values that have been walked. A walk that meets one gives None, so that a cluster is
    judged once, however many Transposes surround it.
    """
    members: dict[Node, None] = {}
    seen, pending = {seed}, [seed]
    while pending:
        value = pending.pop()
        if value in known:
            return None
        known[value] = None
        for node in (value.producer(), *readers(value)):
            if node is None or node in members or node.graph is not graph or obstacle(node, perm):
                continue
            linked = [v for v in (*data_inputs(node), *node.outputs) if rank(v) == len(perm)]
            if value in linked:
                members[node] = None
                pending += [v for v in linked if v not in seen and not is_weight(v)]
                seen.update(linked)
    outputs = (value for node in members for value in node.outputs)
    ordered = upstream(outputs, lambda node: node in members or axes_of(node) is not None)
    cluster = Cluster(graph, perm, {node: None for node in ordered if node in members})
    known.update({value: cluster for value in seen if not is_weight(value)})
    return cluster
