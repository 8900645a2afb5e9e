"""The rewrite that puts the tuned and the plain form of a model into the two branches of an If."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.analysis.nesting import if_else, obstacle_to_nesting, recomputed
from onnxopt.graph.model import Model, defined_in
from onnxopt.graph.nodes import kind, reads, upstream
from onnxopt.graph.values import is_constant, is_float, is_tensor, name_of, rank
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Declined, Outcome, Stage, rule
from onnxopt.rewrite.driver import Driver
from onnxopt.search.guard.condition import is_inside_envelope
from onnxopt.search.guard.difference import differing_part
from onnxopt.search.guard.envelope import Guard, SizeBound
from onnxopt.search.guard.weights import SharedWeights

RULE = "guard"
ID = f"{RULE}@graph"
# Of an input whose rank is not declared.
_MOST_AXES = 32
# Starts the doc string of a guard's If, by which the check finds it.
_DESCRIPTION = "onnxopt tuned the first branch for inputs with "


def add_guard(
    driver: Driver, guard: Guard, plain_model: Callable[[], Model], common_names: Collection[str]
) -> bool:
    """Have the driver's model compute as the plain one does outside the envelope. Returns whether it does.

    Both models must have been rewritten from one whose values had the `common_names`.
    """
    asked: list[Graph] = []

    def guard_rule(g: Builder, graph: Graph) -> Outcome:
        """tuned(x) = If(x is inside the envelope, tuned(x), plain(x))"""
        if graph is not g.model.graph or asked:
            return None
        asked.append(graph)
        return _branched(g, guard, plain_model().graph, common_names)

    guard_rule.__name__ = RULE
    driver.run_rules([rule(WHOLE_GRAPH, stage=Stage.CHOICE)(guard_rule)], choose=lambda _: "")
    return any(rewrite.id == ID for rewrite in driver.journal.rewrites[-1:])


def _branched(g: Builder, guard: Guard, plain: Graph, common_names: Collection[str]) -> Outcome:
    if not _fits_inputs(guard, g.model):
        return Declined("its envelope does not fit the model's inputs")
    weights = SharedWeights(g)
    differing = differing_part(g.graph, plain, common_names, weights)
    if not differing.results:
        return Declined("the choices change nothing")
    tuned_values, plain_values = ({name_of(v): v for v in defined_in(graph)} for graph in (g.graph, plain))
    plain_results = [plain_values[name_of(value)] for value in differing.results]
    plain_nodes = upstream(plain_results, lambda node: node not in differing.shared_start)
    if obstacle := obstacle_to_nesting(differing.nodes, differing.results):
        return obstacle

    def copied(nodes: Sequence[Node], results: Sequence[Value], inputs: dict[Value, Value]) -> list[Value]:
        made_before = len(g.nodes)
        copies = recomputed(g, nodes, results, inputs)
        weights.take_from_subgraphs(g.nodes[made_before:])
        return copies

    def plain_branch() -> list[Value]:
        inside = set(plain_nodes)
        read = dict.fromkeys((*(value for node in plain_nodes for value in reads(node)), *plain_results))
        inputs = {
            value: weights.stored_or_rearranged(value) if is_constant(value) else tuned_values[name_of(value)]
            for value in read
            if value.producer() not in inside
        }
        return copied(plain_nodes, plain_results, inputs)

    condition = is_inside_envelope(g, guard)
    results = if_else(g, condition, lambda: copied(differing.nodes, differing.results, {}), plain_branch)
    branch = g.nodes[-1]
    branch.doc_string = _DESCRIPTION + str(guard)
    g.consume(*differing.nodes)
    return g.replace_values(dict(zip(differing.results, results, strict=True)), note=str(guard))


def _fits_inputs(guard: Guard, model: Model) -> bool:
    """Whether the guard tests anything, and only what the model has. One from a stored plan may not."""
    tensors = {name_of(value): value for value in model.required_inputs if is_tensor(value)}

    def fits(bound: SizeBound) -> bool:
        if bound.input not in tensors or not bound.axes or (bound.least, bound.most) == (None, None):
            return False
        count = rank(tensors[bound.input])
        return set(bound.axes) <= set(range(_MOST_AXES if count is None else count))

    has_peaks = all(name in tensors and is_float(tensors[name]) for name in guard.peaks)
    return bool(guard.sizes or guard.peaks) and has_peaks and all(map(fits, guard.sizes))


@contextlib.contextmanager
def branches_swapped(model: Model, guard: Guard) -> Iterator[None]:
    """Within the block, each input takes the branch of the guard that it otherwise would not."""
    found = [n for n in model.nodes() if kind(n) == "If" and n.doc_string == _DESCRIPTION + str(guard)]

    def swap() -> None:
        for node in found:
            first, second = (node.attributes[name].value for name in ("then_branch", "else_branch"))
            node.attributes["then_branch"] = ir.AttrGraph("then_branch", second)
            node.attributes["else_branch"] = ir.AttrGraph("else_branch", first)

    swap()
    try:
        yield
    finally:
        swap()
