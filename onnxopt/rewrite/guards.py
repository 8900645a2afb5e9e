"""What a patch would remove, and the guards that every rule needs."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_ir import DataType, Node, OptionalType, SequenceType, TensorType, TypeProtocol, Value

from onnxopt.graph.nodes import first_input, kind, nested, reads, signature, subgraphs
from onnxopt.graph.ops import is_foreign
from onnxopt.graph.values import all_readers, is_constant, is_pinned, rank, stored_bytes, why_pinned
from onnxopt.rewrite.patch import Declined, Patch

# About what a node itself takes in the file.
NODE_BYTES = 256
# Room for the bias or the per-channel vectors that a rewrite may add, but not for a copy of shared weights.
_GROWTH_OF_A_PATCH = 64 * 1024
# All patches together get this much, and this share of the file.
_GROWTH_OF_A_RUN, _GROWTH_SHARE = 32 * 1024, 0.01


@dataclass(frozen=True)
class Removal:
    """The nodes and constants that a patch leaves unread. Nodes come before their producers."""

    nodes: list[Node]
    constants: list[Value]


def removal(patch: Patch) -> Removal:
    """Everything that nothing would read once the patch is in."""
    new_nodes = set(nested(patch.nodes))
    results, consumed = set(patch.replacements.values()), set(patch.consumed)
    dead: dict[Node, None] = {}
    gone: set[Node] = set()
    constants: dict[Value, None] = {}

    def is_needed(value: Value) -> bool:
        if value in patch.replacements:
            return any(reader in new_nodes for reader in all_readers(value))
        return (
            value in results
            or is_pinned(value)
            or any(r in new_nodes or (r.graph is not None and r not in gone) for r in all_readers(value))
        )

    pending = [*patch.unread, *patch.replacements, *(node.outputs[0] for node in patch.consumed)]
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None:
            if is_constant(value) and not is_needed(value):
                constants[value] = None
        elif node not in dead and not any(map(is_needed, node.outputs)):
            if is_foreign(node) and node not in consumed:
                continue
            dead[node] = None
            gone.update(nested([node]))
            pending += reads(node)
    return Removal(list(dead), list(constants))


def new_constants(patch: Patch) -> list[Value]:
    values = [*(v for node in patch.nodes for v in reads(node)), *patch.replacements.values()]
    return [value for value in dict.fromkeys(values) if is_constant(value) and value.graph is None]


def needs_identity(old: Value, new: Value) -> bool:
    """Whether `new` cannot take over the name of a value that must keep it."""
    node = new.producer()
    return is_pinned(old) and (node is None or is_pinned(new) or node.graph not in (None, old.graph))


def is_futile(patch: Patch, removed: Removal) -> bool:
    """Whether the patch would only trade the Identity that names an output for another."""
    return [kind(node) for node in removed.nodes] == ["Identity"] and any(
        needs_identity(old, new) for old, new in patch.replacements.items()
    )


def objection(patch: Patch, removed: Removal, opset: int) -> Declined | None:
    """Why the patch cannot go in, if it cannot."""
    dead = set(removed.nodes)
    survivors = [node for node in patch.consumed if node not in dead]
    if survivors:
        return Declined(_why_needed(survivors, dead, patch))
    if any(node.graph is not patch.graph for node in patch.consumed):
        return Declined("it would move work into a subgraph")
    if any(map(_gathers_rows_of_strings, nested(patch.nodes))):
        return Declined("ONNX Runtime's Gather copies only the first string of each row")
    for old, new in patch.replacements.items():
        if needs_identity(old, new) and not _identity_takes(old.type or new.type, opset):
            return Declined(f"{why_pinned(old)}, and an Identity does not take its type at this opset")
    return None


def _gathers_rows_of_strings(node: Node) -> bool:
    return kind(node) == "Gather" and first_input(node).dtype == DataType.STRING and rank(node.inputs[0]) != 1


def growth(patch: Patch, removed: Removal) -> int:
    """The bytes that the patch adds to the file. A small constant in place of a node adds none."""
    added = _bytes(new_constants(patch), patch.nodes) - _bytes(removed.constants, removed.nodes)
    return 0 if 0 < added <= NODE_BYTES * len(removed.nodes) else added


def objection_to_growth(added: int, so_far: int, file_bytes: int) -> Declined | None:
    """A refusal if the patch adds too many bytes, by itself or together with those before it."""
    if added > _GROWTH_OF_A_PATCH:
        return Declined(f"the file would grow by {added:,} bytes, as the weights have other readers")
    if added > 0 and so_far + added > _GROWTH_OF_A_RUN + _GROWTH_SHARE * file_bytes:
        return Declined(f"the file would grow by {so_far + added:,} bytes in all")
    return None


def _identity_takes(value_type: TypeProtocol | None, opset: int) -> bool:
    known = signature("", "Identity", opset)
    return known is not None and _spelling(value_type) in known.constraints[known.input_type(0)]


def _spelling(value_type: object) -> str:
    """A type as schemas write it. onnx-ir has none for a map, which no Identity takes."""
    if isinstance(value_type, SequenceType | OptionalType):
        container = "seq" if isinstance(value_type, SequenceType) else "optional"
        return f"{container}({_spelling(value_type.elem_type)})"
    return f"tensor({value_type.dtype.name.lower()})" if isinstance(value_type, TensorType) else ""


def _bytes(constants: list[Value], nodes: list[Node]) -> int:
    bodies = (body for node in nested(nodes) for body in subgraphs(node))
    return sum(map(stored_bytes, (*constants, *(v for body in bodies for v in body.initializers.values()))))


def _why_needed(survivors: list[Node], dead: set[Node], patch: Patch) -> str:
    involved = dead.union(survivors)
    for value in (v for node in survivors for v in node.outputs if v not in patch.replacements):
        if is_pinned(value):
            return why_pinned(value)
        for reader in all_readers(value):
            if reader.graph is not None and reader not in involved:
                return f"{value.name} is also read by {reader.name}"
    return f"{survivors[0].name} is still needed"
