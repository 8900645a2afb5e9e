"""Telling the user how far the Tiles got, and what stopped them."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Node, Value

from onnxopt.graph.nodes import kind, reads
from onnxopt.graph.ops import is_random
from onnxopt.graph.values import is_pinned, name_of, readers
from onnxopt.rewrite import Builder
from onnxopt.rewrite.journal import Finding
from onnxopt.rules.batch.tiles import as_repeated
from onnxopt.text import some


def account(g: Builder, nodes: Sequence[Node]) -> Finding:
    """The finding on how many of these nodes, which are in order, run once, and on what stopped each Tile."""
    shared = {value for value in g.graph.inputs if value.name in g.options.broadcast}
    own = {value for value in g.model.required_inputs if value not in shared}
    tiles: list[Value] = []
    once = 0
    for node in nodes:
        inputs = reads(node)
        if as_repeated(g, node.outputs[0]) and inputs[0] in shared:
            tiles.append(node.outputs[0])
            own.update(node.outputs)
        elif kind(node) != "Shape" and not own.isdisjoint(inputs):
            own.update(node.outputs)
        elif not shared.isdisjoint(inputs):
            shared.update(node.outputs)
            once += 1
    stops = {name_of(tile): "it is an output, or kept" for tile in tiles if is_pinned(tile)}
    own.difference_update(tiles)
    stops |= {name_of(reader): _obstacle(reader, own) for tile in tiles for reader in readers(tile)}
    text = f"{once} of {len(nodes)} nodes run once for the whole batch; "
    named = some([f"{name} ({reason})" for name, reason in stops.items()])
    text += f"a Tile remains for {named}." if stops else "no Tile remains."
    data = {"shared_nodes": once, "tiles": len(tiles), "stops": stops}
    return Finding("broadcast", ", ".join(g.options.broadcast), text, data, is_headline=True)


def _obstacle(node: Node, own: set[Value]) -> str:
    if is_random(node):
        return f"{kind(node)} draws random numbers"
    if not own.isdisjoint(reads(node)):
        return f"{kind(node)} also reads rows that differ"
    return f"{kind(node)} is not known to keep the rows apart"
