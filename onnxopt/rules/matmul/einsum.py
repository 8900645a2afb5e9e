from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.graph.equation import einsum_labels
from onnxopt.graph.nodes import given_inputs
from onnxopt.graph.values import dims, is_constant, is_float
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule


@rule(op("Einsum", name="node"))
def einsum_as_matmul(g: Builder, node: Node) -> Outcome:
    """Einsum("bhid,bhjd->bhij", a, b) = MatMul(a, Transpose(b)), for any sum over one shared axis.

    With one operand and no sum it is a Transpose.
    """
    inputs = given_inputs(node)
    if len(inputs) > 2 or all(map(is_constant, inputs)) or (parsed := einsum_labels(node)) is None:
        return None
    terms, result = parsed
    if len(inputs) == 1:
        return g.replace(_arranged(g, inputs[0], terms[0], result)) if len(result) == len(terms[0]) else None
    summed = {label for term in terms for label in term if label not in result}
    if len(summed) != 1 or not all(summed <= set(term) for term in terms) or not is_float(inputs[0]):
        return Declined("it is no product of floats over one shared axis")
    (inner,) = summed
    depths = {(dims(value) or ())[term.index(inner)] for value, term in zip(inputs, terms, strict=True)}
    if len(depths) > 1 and not all(isinstance(depth, int) and depth > 1 for depth in depths):
        return Declined("the summed axis may be broadcast, which MatMul does not do")
    plans = [
        (first, plan)
        for first in (0, 1)
        if (plan := _plan(terms[first], terms[1 - first], inner, result)) is not None
    ]
    if not plans:
        return Declined("it would need Reshapes as well")

    def transposes(first: int, plan: tuple[str, str, str]) -> int:
        moved = (plan[i] != terms[k] and not is_constant(inputs[k]) for i, k in enumerate((first, 1 - first)))
        return sum(moved) + (plan[2] != result)

    first, (left, right, made) = min(plans, key=lambda each: transposes(*each))
    a = _arranged(g, inputs[first], terms[first], left)
    b = _arranged(g, inputs[1 - first], terms[1 - first], right)
    return g.replace(_arranged(g, g.op("MatMul", a, b), made, result))


def _plan(a: str, b: str, inner: str, result: str) -> tuple[str, str, str] | None:
    """The orders in which MatMul takes its operands and gives its result."""
    batch = "".join(label for label in result if label in a and label in b)
    rows = "".join(label for label in result if label not in b)
    columns = "".join(label for label in result if label not in a)
    if len(columns) > 1 or (batch and not (rows and columns)):
        return None
    # The second operand is broadcast along all the rows but the last.
    left = rows[:-1] + batch + rows[-1:]
    return left + inner, batch + inner + columns, left + columns


def _arranged(g: Builder, value: Value, have: str, want: str) -> Value:
    return value if have == want else g.op("Transpose", value, perm=[have.index(label) for label in want])
