"""PyTorch models, traced by torch.onnx.export."""

from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from scripts.corpus.export import OPSET
from scripts.corpus.export.networks import Ranker, ResNet18, UNet, keep_activations_near_one
from scripts.manifest import Model

Axes = dict[int, str]

BATCH = {0: "batch"}
SEQUENCE = {**BATCH, 1: "sequence"}
IMAGE = {**BATCH, 2: "height", 3: "width"}


def image_classifier(model: Model, path: Path) -> None:
    network = transformers.AutoModelForImageClassification.from_pretrained(model.downloads)
    _export(network, _examples(model, BATCH), {"logits": BATCH}, path)


def text_classifier(model: Model, path: Path) -> None:
    network = transformers.AutoModelForSequenceClassification.from_pretrained(model.downloads)
    _export(network, _token_examples(model), {"logits": BATCH}, path)


def language_model(model: Model, path: Path) -> None:
    network = transformers.AutoModelForCausalLM.from_pretrained(model.downloads)

    def call(ids: Tensor, mask: Tensor) -> Tensor:
        return network(ids, attention_mask=mask, use_cache=False).logits

    _export(_Called(network, call), _token_examples(model), {"logits": SEQUENCE}, path)


def whisper_encoder(model: Model, path: Path) -> None:
    network = transformers.WhisperModel.from_pretrained(model.downloads).encoder
    _export(network, _examples(model, BATCH), {"last_hidden_state": BATCH}, path)


def resnet18(model: Model, path: Path) -> None:
    network = ResNet18()
    network.load_state_dict(load_file(model.downloaded(".safetensors")))
    _export(network, _examples(model, IMAGE), {"logits": BATCH}, path)


def unet(model: Model, path: Path) -> None:
    torch.manual_seed(0)
    network = UNet()
    keep_activations_near_one(network, torch.randn(model.other_shapes["image"]))
    _export(network, _examples(model, IMAGE), {"logits": IMAGE}, path)


def hifigan(model: Model, path: Path) -> None:
    torch.manual_seed(0)
    network = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())
    network.mean.fill_(-2.5)  # about that of a log-mel spectrogram of speech
    keep_activations_near_one(network, network.mean + torch.randn(model.other_shapes["spectrogram"]))
    network.conv_post.weight.data *= 0.3  # a saturated Tanh would hide errors
    inputs = _examples(model, {**BATCH, 1: "frames"})
    _export(network, inputs, {"waveform": {**BATCH, 1: "samples"}}, path)


def ranker(model: Model, path: Path) -> None:
    torch.manual_seed(0)
    inputs = {
        name: (torch.ones(shape, dtype=torch.float32 if name.endswith("dense") else torch.int64), BATCH)
        for name, shape in model.other_shapes.items()
    }
    _export(Ranker(), inputs, {"score": BATCH}, path)


class _Called(nn.Module):
    """A network behind a function of positional tensors, which is all that the tracer can call."""

    def __init__(self, network: nn.Module, call: Callable[..., Tensor | tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.model = network
        self.forward = call


def _examples(model: Model, axes: Axes, dtype: torch.dtype = torch.float32) -> dict[str, tuple[Tensor, Axes]]:
    # The second size has no batch or sequence of 1, which the trace could take for a special case.
    return {name: (torch.ones(shape, dtype=dtype), axes) for name, shape in model.other_shapes.items()}


def _token_examples(model: Model) -> dict[str, tuple[Tensor, Axes]]:
    examples = _examples(model, SEQUENCE, torch.int64)
    examples["attention_mask"][0][-1, -1] = 0  # transformers skips a mask that is all ones
    return examples


def _export(
    network: nn.Module, inputs: dict[str, tuple[Tensor, Axes]], outputs: dict[str, Axes], path: Path
) -> None:
    torch.onnx.export(
        network.eval(),
        tuple(example for example, _ in inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={name: axes for name, (_, axes) in inputs.items()} | outputs,
        opset_version=OPSET,
        dynamo=False,
    )
