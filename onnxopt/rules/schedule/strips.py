from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.batch import holds_layers
from onnxopt.analysis.nesting import for_each, frontier, obstacle_to_nesting, recomputed
from onnxopt.analysis.reach import Reach, local_values
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import kind
from onnxopt.graph.ops import CONVOLUTIONS
from onnxopt.graph.slicing import TO_THE_VERY_END
from onnxopt.graph.values import FLOAT, name_of, rank
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Declined, Outcome, Stage, rule
from onnxopt.rules.schedule.region import body_nodes, joined, obstacle_to_cutting, repeats_layers
from onnxopt.text import counted

# By variant, the positions of the input that a strip has without its halo.
LENGTHS = {counted(2**power, "position"): 2**power for power in range(4, 19)}
# Once an image has shrunk further, its activations fit the cache, while the halo grows fastest.
_LARGEST_PERIOD = 4


@dataclass(frozen=True)
class Chain:
    """The proof that a model's first layers can run on strips of an input. Like a `Batch`, it is by name."""

    source: str
    axis: int
    values: Mapping[str, Reach]
    # Whether it reaches every output.
    is_whole_model: bool

    @property
    def period(self) -> int:
        return math.lcm(*(reach.period for reach in self.values.values()))

    @property
    def halo(self) -> int:
        return self.period * math.ceil(max(reach.halo for reach in self.values.values()) / self.period)

    def allows(self, length: int) -> bool:
        return length >= 2 * self.halo and not length % self.period


# Of a main graph: a proof that was made before rewrites hid the structure that it rests on.
CHAIN = Mark[Chain]("chain")


def prove_chain(g: Builder) -> Chain | None:
    """The longest chain of two or more Convs that starts at a dynamic axis of an input."""
    graph, best, most = g.model.graph, None, 1
    for source in g.model.required_inputs:
        for axis, dim in enumerate(known_dims(source)):
            if isinstance(dim, int) or axis == 0 or source.dtype != FLOAT:
                continue
            local = local_values(graph, source, axis)
            is_whole_model = all(value in local for value in graph.outputs)
            if (rank(source) or 0) > 3 and any(local[v].period > _LARGEST_PERIOD for v in local):
                local = {value: reach for value, reach in local.items() if reach.period <= _LARGEST_PERIOD}
                is_whole_model = False
            if (count := sum(kind(value.producer()) in CONVOLUTIONS for value in local)) > most:
                values = {name_of(value): reach for value, reach in local.items()}
                best, most = Chain(name_of(source), axis, values, is_whole_model), count
    return best


@rule(WHOLE_GRAPH, stage=Stage.SCHEDULE, variants=tuple(LENGTHS))
def chain_in_strips(g: Builder, graph: Graph, variant: str) -> Outcome:
    """f(x) = Concat(f(strip₁), f(strip₂), …), for layers that see only a part of an image or a sound.

    The layers become the body of a Loop, as far as the first that sees the whole input. Strips overlap by a
    halo as wide as the layers reach, and what the cut edges disturb is dropped. The last strip takes the
    remainder, so any length works.
    """
    if graph is not g.model.graph or g.opset < 11 or (chain := CHAIN.get(graph) or prove_chain(g)) is None:
        return None
    length, halo, source = LENGTHS[variant], chain.halo, g.model.value(chain.source)
    if not chain.allows(length):
        return Declined(f"its layers reach over {halo} positions, which is too far for such strips")

    def is_unproven(node: Node) -> bool:
        return not all(value.name in chain.values for value in node.outputs if value.name)

    results = frontier(graph, is_unproven)
    nodes = body_nodes(graph, [source], results)
    if not holds_layers(nodes) or not all(map(rank, results)):
        return None
    if repeats_layers(graph, results):
        return Declined("some layers would run both inside the Loop and after it")
    if obstacle := obstacle_to_nesting(nodes, results) or obstacle_to_cutting(results):
        return obstacle
    reaches = [chain.values[name_of(value)] for value in results]
    whole = g.op("Gather", g.op("Shape", source), chain.axis)
    full_strips = g.op("Div", g.op("Sub", whole, halo), length)
    trips = g.op("Where", g.op("Greater", full_strips, 1), full_strips, 1)
    # Branches with strides may fit together only at some lengths, so each strip leaves the input's remainder.
    extent = g.op("Add", g.op("Mod", whole, chain.period), length + halo)

    def body(index: Value) -> list[Value]:
        """Of each result, what lies beyond the strip's own positions, and then those."""
        own, lead = g.op("Mul", index, length), g.op("Where", g.op("Greater", index, 0), halo, 0)
        is_last = g.op("Equal", g.op("Add", index, 1), trips)
        end = g.op("Where", is_last, whole, g.op("Add", own, extent))
        strip = g.op("Gather", source, g.op("Range", g.op("Sub", own, lead), end, 1), axis=chain.axis)
        beyond, within = [], []
        for part, reach in zip(recomputed(g, nodes, results, {source: strip}), reaches, strict=True):
            start = g.op("Div", g.op("Mul", lead, [reach.scale.numerator]), reach.scale.denominator)
            stop = g.op("Add", start, int(length * reach.scale))
            within.append(g.op("Slice", part, start, stop, [reach.axis]))
            beyond.append(
                g.op("Slice", part, stop, g.op("Where", is_last, [TO_THE_VERY_END], stop), [reach.axis])
            )
        return [*beyond, *within]

    found = for_each(g, trips, "strip", body, last_only=results)
    parts = zip(results, reaches, found[: len(results)], found[len(results) :], strict=True)
    replacements = {
        value: g.op("Concat", joined(g, stack, rank(value) or 0, reach.axis), rest, axis=reach.axis)
        for value, reach, rest, stack in parts
    }
    return g.replace_values(replacements, note=f"strips of {variant}, with a halo of {halo}")
