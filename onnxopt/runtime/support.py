"""Telling a model that is invalid, or too new, from a valid one that the runtime merely cannot run."""

from __future__ import annotations

import re

import onnx

from onnxopt.errors import BadInput
from onnxopt.graph.io.serialize import serialize
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.protos import graphs
from onnxopt.graph.values import SMALL, size
from onnxopt.runtime.loading import runnable
from onnxopt.runtime.process import RunFailed, Runtime, RuntimeLost

# Every runtime that we support loads these.
_SAFE_IR, _SAFE_OPSETS = 10, {"": 22, "ai.onnx.ml": 4}
_LACKS_AN_OP = re.compile("not a registered function/op|Could not find an implementation")


def require_supported(runtime: Runtime, source: Source, model: Model) -> None:
    """Without the runtime nothing can be folded or checked, so this holds with --no-verify too."""
    stamps: dict[str, tuple[int, dict[str, int]]] = (
        {f"IR version {model.ir.ir_version}": (model.ir.ir_version, {})}
        if model.ir.ir_version > _SAFE_IR
        else {}
    )
    for domain, version in model.ir.opset_imports.items():
        if version > _SAFE_OPSETS.get(domain, version):
            stamps[f"{domain} opset {version}".strip()] = (_SAFE_IR, {domain: version})
    for stamp, (ir_version, opsets) in stamps.items():
        probe = onnx.parser.parse_model("probe () => (float y) { y = Constant<value = float {0}>() }")
        probe.ir_version = ir_version
        for domain, version in {"": _SAFE_OPSETS[""], **opsets}.items():
            probe.opset_import.add(domain=domain, version=version)
        try:
            runtime.run_once(probe, {})
        except RuntimeLost:
            return
        except RunFailed:
            raise BadInput(
                f"{source.label} has {stamp}, which is newer than the installed ONNX Runtime loads. "
                "Upgrade onnxruntime, or export the model with an older one."
            ) from None


def require_valid(runtime: Runtime, source: Source, model: Model) -> None:
    """For a model that did not run. It is invalid if the runtime will not load it, and ONNX agrees."""
    if (failure := runtime.failure(runnable(source), [], optimized=False)) is None:
        return
    refusal = str(failure)
    if not _LACKS_AN_OP.search(refusal) and not _passes_checker(model):
        raise BadInput(f"{source.label} is not a valid ONNX model: {refusal.rstrip('.')}. Export it again.")


def _passes_checker(model: Model) -> bool:
    weights = [value for graph in model.graphs() for value in graph.initializers.values()]
    proto = serialize(model, [value for value in weights if (size(value) or 0) > SMALL])
    for graph in graphs(proto.graph):
        graph.name = graph.name or "graph"
        for tensor in graph.initializer:
            for entry in tensor.external_data:
                entry.value = "#"  # The checker's word for data that is not in a file.
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True
