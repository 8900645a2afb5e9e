"""Networks from timm, transformers and ultralytics, through either of PyTorch's exporters.

An axis is dynamic where a model's two sizes differ.
"""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from scripts.corpus.export import OPSET, networks
from scripts.corpus.export.seeding import seed_weights
from scripts.feeds import load_feed, load_feeds
from scripts.manifest import Model

DYNAMO_OPSET = 18  # the oldest that this exporter writes itself
SAMPLES_TO_SCALE_ON = 4

Call = Callable[..., Tensor | Sequence[Tensor]]

# torchvision imports only if these exist, and its compiled ops do not load beside another version of torch.
for _op in "nms", "qnms":
    torch.library.define(f"torchvision::{_op}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")


def from_timm(model: Model, path: Path, name: str) -> None:
    import timm

    torch.manual_seed(0)
    network = timm.create_model(name, exportable=True)
    _export_seeded(model, network, network, ["logits"], path)


def from_ultralytics(model: Model, path: Path, name: str, outputs: Sequence[str] = ("output0",)) -> None:
    """As ultralytics exports it with `dynamic=True, simplify=False`."""
    ultralytics = _ultralytics()
    torch.manual_seed(0)
    network = ultralytics.YOLO(f"{name}.yaml").model.eval()
    _seed(model, network, network)
    network.fuse(verbose=False)
    head = network.model[-1]
    head.dynamic, head.export, head.format = True, True, "onnx"
    for layer in network.modules():
        if isinstance(layer, ultralytics.nn.modules.C2f):
            layer.forward = layer.forward_split
    _export(model, network, network, outputs, path)
    _describe_as_ultralytics(model, path, int(max(network.stride)))


def _describe_as_ultralytics(model: Model, path: Path, stride: int) -> None:
    proto = onnx.load(path)
    batch, channels, *size = model.shapes["images"]
    facts = {"author": "Ultralytics", "stride": stride, "batch": batch, "imgsz": size, "channels": channels}
    onnx.helper.set_model_props(proto, {key: str(value) for key, value in facts.items()})
    onnx.save(proto, path)


@cache
def _ultralytics() -> Any:
    os.environ["YOLO_OFFLINE"] = "true"
    import ultralytics

    return ultralytics


def from_transformers(
    model: Model,
    path: Path,
    name: str,
    outputs: Sequence[str],
    config: dict[str, Any] | None = None,
    part: str = "",
) -> None:
    """The class `name` or its submodule `part`, configured as by default but for `config`."""
    import transformers

    torch.manual_seed(0)
    architecture = getattr(transformers, name)
    network = architecture(architecture.config_class(**config or {})).get_submodule(part)

    def call(first: Tensor, *others: Tensor) -> Tensor | list[Tensor]:
        results = network(first, **dict(zip(list(model.shapes)[1:], others, strict=True)))
        return results if isinstance(results, Tensor) else [results[output] for output in outputs]

    _export_seeded(model, network, call, outputs, path)


def espcn(model: Model, path: Path) -> None:
    torch.manual_seed(0)
    network = networks.espcn()
    _export_seeded(model, network, network, ["upscaled"], path)


def sentence_embedder(model: Model, path: Path) -> None:
    import transformers

    network = transformers.AutoModel.from_pretrained(model.downloads)

    def call(ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        tokens = network(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state
        weights = mask.unsqueeze(-1).expand(tokens.size()).float()
        return nn.functional.normalize((tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=1)

    _export(model, network, call, ["sentence_embedding"], path)


def _export_seeded(model: Model, network: nn.Module, call: Call, outputs: Sequence[str], path: Path) -> None:
    _seed(model, network, call)
    _export(model, network, call, outputs, path)


def _seed(model: Model, network: nn.Module, call: Call) -> None:
    feeds = load_feeds(model.calibration)[:SAMPLES_TO_SCALE_ON]
    batch = [torch.from_numpy(np.concatenate([feed[name] for feed in feeds])) for name in model.shapes]
    seed_weights(network.eval(), lambda: call(*batch))


class _Called(nn.Module):
    """A network behind a function of positional tensors."""

    def __init__(self, network: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = network
        self._call = (call,)  # in a tuple, or a network that is its own call would be registered twice

    def forward(self, *inputs: Tensor) -> Tensor | Sequence[Tensor]:
        return self._call[0](*inputs)


def _export(model: Model, network: nn.Module, call: Call, outputs: Sequence[str], path: Path) -> None:
    # The second size has no batch of 1, which an exporter could take for a special case.
    example = load_feed(model.other_sample)
    axes = {name: _dynamic_axes(shape, model.other_shapes[name]) for name, shape in model.shapes.items()}
    if model.dynamo:
        options = {"dynamic_shapes": (tuple(axes.values()),), "opset_version": DYNAMO_OPSET}
    else:
        options = {"dynamic_axes": axes | {name: {0: "batch"} for name in outputs}, "opset_version": OPSET}
    torch.onnx.export(
        _Called(network, call).eval(),
        tuple(torch.from_numpy(example[name]) for name in model.shapes),
        str(path),
        input_names=list(model.shapes),
        output_names=list(outputs),
        dynamo=model.dynamo,
        external_data=False,
        verbose=False,
        **options,
    )


def _dynamic_axes(shape: list[int], other: list[int]) -> dict[int, str]:
    names = ["batch", "channels", "height", "width"] if len(shape) == 4 else ["batch", "length", "length"]
    return {axis: names[axis] for axis, size in enumerate(shape) if size != other[axis]}
