"""The ops outside the standard that a portable model still has."""

from __future__ import annotations

from collections import Counter

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import MICROSOFT, kind, nested, signature_of
from onnxopt.rewrite.journal import Finding, Journal
from onnxopt.text import some


def account_for_leftovers(model: Model, journal: Journal) -> None:
    """Name those ops in a finding, and drop the import of the runtime's domain if none of them is in it."""
    functions = model.ir.functions
    nodes = [*model.nodes(), *(node for function in functions.values() for node in nested(function))]
    if all(node.domain != MICROSOFT for node in nodes):
        model.ir.opset_imports.pop(MICROSOFT, None)
    left = Counter(
        kind(node)
        for node in model.nodes()
        if signature_of(node) is None and node.op_identifier() not in functions
    )
    if left:
        listed = some([f"{count:,} {name}" for name, count in left.most_common()], most=8)
        text = f"These ops are outside the ONNX standard, so other runtimes may refuse the model: {listed}."
        journal.tell(Finding("target", "ops outside the standard", text, dict(left), is_headline=True))
