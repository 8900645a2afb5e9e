"""Ranks for the inputs whose shape a file does not declare at all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from onnxopt.graph.marks import MISFIT
from onnxopt.graph.model import Model
from onnxopt.graph.shapes.inference import FAULT, forget, infer_graph, new_symbol
from onnxopt.graph.values import dims, is_tensor, name_of, set_dims, size
from onnxopt.inputs.sizes import Shapes, Sizes

# The likeliest first.
_RANKS = (2, 4, 3, 1, 5, 0)


def sizes_by_rank(model: Model, reload: Callable[[], Model], known: Shapes) -> Iterator[Sizes]:
    """The model's sizes under each choice of ranks, beginning with the one that its nodes fit best.

    Ranks are tried out on a copy, which `reload` makes. `known` has the shapes that the user has given.
    """
    unranked = [name_of(v) for v in model.required_inputs if is_tensor(v) and v.shape is None]
    # Shape inference does not look into functions, so those are inlined in the copy.
    if not unranked and not (model.ir.functions and any(size(v) is None for v in model.required_inputs)):
        yield Sizes(model)
        return
    copy = reload()
    inputs = {name_of(value): value for value in copy.graph.inputs}
    for value in model.required_inputs:
        inputs[name_of(value)].shape = value.shape
        set_dims(inputs[name_of(value)], dims(value))

    def misfits(ranks: Mapping[str, int]) -> int:
        """Give the copy's inputs these ranks, and count the nodes that reject them."""
        forget(copy.graph)
        for name in unranked:
            inputs[name].shape = ir.Shape([None] * ranks[name]) if name in ranks else None
            set_dims(inputs[name], [new_symbol() for _ in range(ranks[name])] if name in ranks else None)
        infer_graph(copy.graph)
        return sum(any([MISFIT.pop(node), FAULT.pop(node)]) for node in copy.nodes())

    given = {name: len(known[name]) for name in unranked if name in known}
    best = dict(given)
    for name in (name for name in unranked if name not in given):
        before = misfits(best)
        best[name] = next((rank for rank in _RANKS if misfits(best | {name: rank}) <= before), _RANKS[0])
    uniform = (dict.fromkeys(unranked, rank) | given for rank in _RANKS)
    for ranks in (best, *(each for each in uniform if each != best)):
        misfits(ranks)
        yield Sizes(copy)
