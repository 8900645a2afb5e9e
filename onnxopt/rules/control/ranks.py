from __future__ import annotations

from collections import deque

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.copies import Copier
from onnxopt.graph.marks import MISFIT
from onnxopt.graph.nodes import input_at, kind, operand, owner, subgraphs, upstream
from onnxopt.graph.ops import BROADCASTING, CONVOLUTIONS, POOLS, RECURRENT, REDUCTIONS, SOFTMAXES
from onnxopt.graph.values import dims, graph_of, is_unused, rank, readers, set_dims
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule
from onnxopt.rules.control.inlining import BRANCHES, inlined

_LOOKAHEAD = 64
_GEMMS = ("Gemm", "com.microsoft.FusedGemm")
# The ops whose kernels reject all dims that ONNX's inference rejects.
_STRICT = BROADCASTING | CONVOLUTIONS | POOLS | REDUCTIONS | SOFTMAXES | RECURRENT | {"Expand"}
_STRICT |= {"ConvTranspose", "DepthToSpace", "Flatten", "Gather", "LayerNormalization", "Reshape", "Split"}
_STRICT |= {"MatMul", "MatMulInteger", "QLinearMatMul", "SpaceToDepth", "Squeeze", "TopK", "Transpose"}
_STRICT |= {"com.microsoft.DynamicQuantizeMatMul", "com.microsoft.FusedMatMul", "com.microsoft.QGemm"}
_STRICT |= {"com.microsoft.MatMulIntegerToFloat"}
_FIXED_RANKS = {"GRU": 3, "LSTM": 3, "RNN": 3, "Gemm": 2, "DepthToSpace": 4, "SpaceToDepth": 4}


@rule(op("If", name="node"))
def only_viable_branch(g: Builder, node: Node) -> Outcome:
    """If(c, a, b) = a, where b is sure to fail, at an op of its own or at a later one.

    The first happens where a branch was written for other sizes than the model's inputs have. Runtimes refuse
    to load such a branch once they see its sizes. The second comes from torch, which writes x.squeeze(axis)
    on a dynamic dim as an If whose branches differ in rank.
    """
    bodies: list[Graph] = [operand(node, name) for name in BRANCHES]
    if len(viable := [body for body in bodies if not _always_fails(body)]) == 1:
        return inlined(g, node, viable[0])
    pairs = zip(*(map(rank, body.outputs) for body in bodies), strict=False)
    if not any(a != b and None not in (a, b) for a, b in pairs):
        return None
    viable = [body for body in bodies if not _fails_later(g, node, body)]
    return inlined(g, node, viable[0]) if len(viable) == 1 else None


@rule(op("Loop", name="node"))
def loop_without_trips(g: Builder, node: Node) -> Outcome:
    """Loop(states) = states, where the body is sure to fail, so that the Loop can only make no trip."""
    body: Graph = operand(node, "body")
    if not _always_fails(body):
        return None
    states = node.inputs[2:]
    if not all(map(is_unused, node.outputs[len(states) :])):
        return Declined("the dims of what it stacks are not defined after no trips")
    pairs = zip(states, node.outputs, strict=False)
    return g.replace(*(first if last.name else None for first, last in pairs))


def _always_fails(body: Graph) -> bool:
    return any(map(_is_rejected, body))


def _is_rejected(node: Node) -> bool:
    """Whether the node fails whenever it runs. ONNX Runtime lets some operands pass that ONNX does not."""
    if kind(node) == "If":
        return all(map(_always_fails, subgraphs(node)))
    if not MISFIT.get(node):
        return False
    if kind(node) == "Concat":
        return all(0 not in (dims(value) or ()) for value in node.inputs)
    return rank(node.inputs[0]) != 1 if kind(node) in _GEMMS else kind(node) in _STRICT


def _fails_later(g: Builder, node: Node, body: Graph) -> bool:
    """Infer copies of the next nodes, as if this branch were always taken."""
    supposed = {old: Value(type=new.type) for old, new in zip(node.outputs, body.outputs, strict=True)}
    for stand_in, result in zip(supposed.values(), body.outputs, strict=True):
        set_dims(stand_in, dims(result))
    copier = Copier(g, supposed)
    for later in _next_nodes(node):
        copy = g.adopt(copier.node(later))
        given, needed = rank(input_at(copy, 0)), _needed_rank(copy)
        # ONNX Runtime's Gemm takes a vector for a row.
        if given is not None and needed not in (None, given) and (kind(copy), given) != ("Gemm", 1):
            return True
    return False


def _next_nodes(node: Node) -> list[Node]:
    """The nearest that depend on the node and run whenever it does, producers first."""
    found, pending = {node: None}, deque([node])
    while pending and len(found) < _LOOKAHEAD:
        for value in pending.popleft().outputs:
            for reader in readers(value)[:_LOOKAHEAD]:
                holder: Node | None = reader
                while holder is not None and holder.graph is not node.graph:
                    holder = owner(graph_of(holder))
                if holder is not None and holder not in found:
                    found[holder] = None
                    pending.append(holder)
    del found[node]
    return upstream((later.outputs[0] for later in found), found.__contains__)


def _needed_rank(node: Node) -> int | None:
    if kind(node) in (*CONVOLUTIONS, "ConvTranspose"):
        return rank(node.inputs[1])
    if kind(node) in POOLS:
        return len(operand(node, "kernel_shape")) + 2
    if kind(node) == "Transpose":
        return len(operand(node, "perm", ())) or None
    return _FIXED_RANKS.get(kind(node))
