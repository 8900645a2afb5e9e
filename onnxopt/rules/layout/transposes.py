from __future__ import annotations

from collections.abc import Iterator

from onnx_ir import Node, Value

from onnxopt.analysis.views import Perm, View, axes_of, build, inverse, moves_data, to_channels_first, view_of
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, upstream
from onnxopt.graph.ops import DEQUANTIZE, QUANTIZE, VIEWS
from onnxopt.graph.values import constant, dims, is_pinned, rank, readers, set_dims, size
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.layout.cluster import Cluster, grow, is_weight
from onnxopt.rules.layout.cost import NOTHING, GuessedSizes, saving
from onnxopt.rules.layout.ops import convert, data_inputs, extra_passes, obstacle, result_perm


@rule(op(VIEWS, name="node"), stage=Stage.RESTRUCTURE)
def convert_layout(g: Builder, node: Node) -> Outcome:
    """Transpose⁻¹(f(Transpose(x))) = f′(x), for a whole cluster f of ops whose axes can be renumbered.

    A channels-last network, with Transposes round each Conv, becomes NCHW. Any other permutation cancels in
    the same way. Transposes remain only on the cluster's boundary, and must move less data than before.
    """
    result = node.outputs[0]
    view, chain = view_of(result)
    if not chain:
        return None
    for seed, perm in ((result, view.backward), (view.source, view.forward)):
        whole = None if perm == tuple(sorted(perm)) else grow(g.graph, seed, perm, _known(g, perm))
        if whole is not None and whole.nodes:
            gain, best = max(((saving(part), part) for part in _parts(whole)), key=lambda pair: pair[0])
            if gain > NOTHING:
                return _rewrite(g, best)
    return _explanation(g, node, view)


def _known(g: Builder, perm: Perm) -> dict[Value, Cluster | None]:
    known: dict[Value, Cluster | None] = g.memo.setdefault(("layout", perm), {})
    return known


def _parts(whole: Cluster) -> Iterator[Cluster]:
    """The cluster, and the parts of it that may pay where its fringe spoils the whole."""
    sizes = GuessedSizes(whole, 256)
    lean: set[Node] = set()
    for node in whole.nodes:
        inputs = data_inputs(node)
        grows = sizes.elements(node.outputs[0]) > sum(map(sizes.elements, inputs))
        follows = all(v.producer() in lean for v in inputs if v.producer() in whole.nodes)
        if follows and not grows and not extra_passes(node, whole.perm):
            lean.add(node)
    cancelling = (view.source for view in whole.exits.values() if not moves_data(view.axes))
    core = set(upstream(cancelling, whole.nodes.__contains__))
    yield _with_whole_units(whole)
    for part in (lean, core):
        if 0 < len(part) < len(whole.nodes):
            yield _with_whole_units(whole.only(part))


def _with_whole_units(cluster: Cluster) -> Cluster:
    """A QuantizeLinear stays with the op before it, and a DequantizeLinear with those after it."""

    def partners(node: Node) -> list[Node | None]:
        if kind(node) in QUANTIZE:
            return [first_input(node).producer()]
        return [*readers(node.outputs[0])] if kind(node) in DEQUANTIZE else []

    def comes_along(node: Node | None) -> bool:
        return node is None or node in cluster.nodes or axes_of(node) is not None

    return cluster.only(node for node in cluster.nodes if all(map(comes_along, partners(node))))


def _rewrite(g: Builder, cluster: Cluster) -> Outcome:
    converted: dict[Value, Value] = {}
    built: dict[View, Value] = {}

    def make(view: View) -> Value:
        if view not in built:
            built[view] = build(g, View(converted.get(view.source, view.source), view.axes))
        return built[view]

    for node in cluster.nodes:
        data = [
            _stored_as(g, value, cluster.perm) if is_weight(value) else make(cluster.entries[value])
            for value in data_inputs(node)
        ]
        for old, new in zip(node.outputs, convert(g, node, data, cluster.perm), strict=True):
            shape = dims(old) or ()
            set_dims(new, [shape[axis] for axis in result_perm(node, cluster.perm)])
            new.type, converted[old] = old.type, new
    replacements = {value: make(view) for value, view in cluster.exits.items()}
    if not replacements:
        return None
    g.consume(*cluster.nodes)
    return g.replace_values(replacements, note=f"a cluster of {len(cluster.nodes)}, by {list(cluster.perm)}")


def _stored_as(g: Builder, weight: Value, perm: Perm) -> Value:
    missing, node = len(perm) - (rank(weight) or 0), weight.producer()
    if size(weight) == 1:
        return weight
    array = constant(weight if node is None else first_input(node))
    assert array is not None
    array = array.reshape((1,) * missing + array.shape).transpose(perm)
    if node is None:
        # ONNX Runtime knows a constant for each channel as [C, 1, 1].
        return g.constant(array[0] if missing and len(array) == 1 else array)
    axis = operand(node, "axis", 1) % (len(perm) - missing) + missing
    settings = {} if size(given_inputs(node)[1]) == 1 else {"axis": perm.index(axis)}
    return g.op(kind(node), array, *node.inputs[1:], like=node, **settings)


def _explanation(g: Builder, node: Node, view: View) -> Declined | None:
    """Why a Transpose to or from channels last is still there."""
    count = len(view.axes)
    perm, first = axes_of(node), to_channels_first(count)
    if count < 3 or perm not in (first, inverse(first)) or not moves_data(view.axes):
        return None
    seed = view.source if perm == first else node.outputs[0]
    if ("blocker", seed) not in g.memo:
        cluster = _known(g, first).get(seed)
        # Other rules may have replaced some of its nodes since the cluster was grown.
        members = [member for member in (cluster.nodes if cluster else ()) if member.graph is not None]
        values = [seed, *(value for member in members for value in (*data_inputs(member), *member.outputs))]
        values = [value for value in values if rank(value) == count and not is_weight(value)]
        g.memo.update(
            dict.fromkeys((("blocker", value) for value in [seed, *values]), _blocker(values, first))
        )
    return Declined(g.memo["blocker", seed])


def _blocker(values: list[Value], perm: Perm) -> str:
    for node in (node for value in values for node in (*readers(value), value.producer())):
        if node is not None and axes_of(node) is None:
            reason = obstacle(node, perm) or (
                extra_passes(node, perm) and "would be slower in another layout"
            )
            if reason:
                return f"the cluster is blocked by {node.name} ({node.op_type}), which {reason}"
    for value in values:
        if value.is_graph_input() or value.is_graph_output():
            role = "input" if value.is_graph_input() else "output"
            return f"the {role} {value.name} is channels last, which --io-layout nchw would change"
        if is_pinned(value):
            return f"{value.name} is kept"
    return "converting the cluster would not move less data"
