"""The one place where a graph is changed."""

from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.graph.edits import remove, replace_output, set_input
from onnxopt.graph.marks import KEPT, LIKE, SHARED
from onnxopt.graph.model import Model, defined_in
from onnxopt.graph.nodes import nested, subgraphs, upstream
from onnxopt.graph.shapes.inference import infer
from onnxopt.graph.values import dims, graph_of, is_pinned, name_of, set_dims
from onnxopt.rewrite.guards import Removal, needs_identity, new_constants
from onnxopt.rewrite.patch import Patch
from onnxopt.text import shortened

_LONGEST_NAME = 200


def apply(model: Model, patch: Patch, removed: Removal, anchor: Node | None) -> list[Node]:
    """Put the patch in, just before `anchor`, and return the nodes that were added."""
    graph, added = patch.graph, list(patch.nodes)
    constants = new_constants(patch)
    parts = upstream((node.outputs[0] for node in patch.consumed), set(patch.consumed).__contains__)
    new_nodes, dead, unread = set(nested(added)), set(removed.nodes), set(removed.constants)
    for old, new in patch.replacements.items():
        vanishes = old.producer() in dead or old in unread
        if new.producer() in new_nodes and dims(old) is not None:
            # The two are equal, and the readers know the old symbols.
            new.type = old.type
            set_dims(new, dims(old))
        for reader, index in old.uses():
            if reader not in new_nodes:
                set_input(reader, index, new)
        if needs_identity(old, new):
            added.append(Node("", "Identity", [new], version=model.opset))
            infer(added[-1])
            new = added[-1].outputs[0]
        if is_pinned(old) or (vanishes and new.name is None):
            _pass_on_name(model, old, new)
    _name_new(model, added, parts, dead)
    for value in constants:
        value.name = value.name or model.value_names.claim("constant")
        (model.graph if SHARED.get(value) else graph).register_initializer(value)
    _name_bodies(model, added, removed.nodes)
    for node in nested(added):
        model.ir.opset_imports.setdefault(node.domain, node.version or 1)
    if anchor is None:
        graph.extend(added)
    else:
        graph.insert_before(anchor, added)
    for node in removed.nodes:
        remove(node)
    for value in removed.constants:
        graph_of(value).initializers.pop(name_of(value))
    return added


def _pass_on_name(model: Model, old: Value, new: Value) -> None:
    name = name_of(old)
    if is_pinned(old):
        old.name = model.value_names.claim(name)
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)
    new.name = name
    KEPT.move(old, new)
    if old.is_graph_output():
        new.type, new.shape = old.type, old.shape
        old.shape = None
        replace_output(old, new)


def _name_new(model: Model, added: list[Node], parts: list[Node], dead: set[Node]) -> None:
    """A node that stands for several is named after them all, in the order in which they ran."""
    whole = shortened("+".join(map(name_of, parts)) or "patch", _LONGEST_NAME)
    heirs = {node for node in added if LIKE.get(node) is not None} or set(added[-1:])
    free = {name_of(node) for node in dead}
    for node in added:
        like = LIKE.pop(node)
        if node not in heirs:
            wanted = f"{name_of(parts[-1]) if parts else whole}/{node.op_type}"
        else:
            wanted = whole if len(heirs) == 1 and parts else name_of(like or node) or whole
        node.name = wanted if wanted in free else model.node_names.claim(wanted)
        free.discard(wanted)
        for value in node.outputs:
            if value.name is None:
                value.name = model.value_names.claim(f"{node.name}:out")
        for index, source in enumerate(node.inputs):
            if source is not None and source.name is None:
                source.name = model.value_names.claim(f"{node.name}:{index}")


def _name_bodies(model: Model, added: list[Node], dead: list[Node]) -> None:
    """What new subgraphs hold keeps its name only if that is unused, or comes free with the patch."""
    if not (new := _held(added)):
        return
    taken = {node.name for node in added}
    moved = (node for node in dead if node.name not in taken)
    free = {(isinstance(item, Node), item.name) for item in (*_held(dead), *moved)}
    for item in new:
        if (key := (isinstance(item, Node), item.name)) in free:
            free.remove(key)
        else:
            names = model.node_names if isinstance(item, Node) else model.value_names
            item.name = names.claim(name_of(item))


def _held(nodes: list[Node]) -> list[Node | Value]:
    return [item for node in nested(nodes) for body in subgraphs(node) for item in (*body, *defined_in(body))]
