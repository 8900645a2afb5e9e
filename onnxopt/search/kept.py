"""The nodes that the user keeps in fp32."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.errors import unknown_name
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import name_of
from onnxopt.rewrite.journal import Journal


def requested(wanted: Sequence[str], model: Model, journal: Journal) -> set[str]:
    """The nodes of these names or ops, and those that the rewrites so far have made of such nodes."""
    present = {name_of(node): kind(node) for node in model.nodes()}
    gone = {node.name: node.op for rewrite in journal.rewrites for node in rewrite.removed}
    known = dict.fromkeys((*present.values(), *gone.values(), *present, *gone))
    for name in wanted:
        if name not in known:
            raise unknown_name("op or node", name, known)
    found = set(wanted)
    for rewrite in journal.rewrites if wanted else ():
        before, after = ({node.name for node in side} for side in (rewrite.removed, rewrite.added))
        if any(n.name not in after and (n.name in found or n.op in wanted) for n in rewrite.removed):
            found |= after - before
    return {name for name, op in present.items() if name in found or op in wanted}
