"""Seeded weights that behave like trained ones: nothing fades or explodes, and no layer is an identity."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

LINEAR_LAYERS = nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.Linear
# With shifts of zero, each normalization and Relu of a deep untrained network amplifies rounding errors.
BATCH_NORM_SHIFT = 0.5
# The least variance that a channel is given, as a share of the layer's mean square.
VARIANCE_FLOOR = 0.05


@torch.no_grad()
def seed_weights(network: nn.Module, run: Callable[[], object]) -> None:
    """Vary the constant parameters, then scale each layer on the real inputs that `run` feeds the network."""
    for layer in list(network.modules()):
        if nn.utils.parametrize.is_parametrized(layer, "weight"):
            nn.utils.parametrize.remove_parametrizations(layer, "weight")
        for name, parameter in layer.named_parameters(recurse=False):
            if parameter.requires_grad and parameter.min() == parameter.max():
                _vary(parameter, name, layer)

    scaled = set()

    def scale_to_unit_deviation(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if layer.weight in scaled or not layer.weight.requires_grad:  # shared, or fixed by the architecture
            return output
        scaled.add(layer.weight)
        if (deviation := output.std()) > 0:
            for parameter in layer.parameters(recurse=False):
                parameter /= deviation
        return layer.forward(*inputs)

    hooks = []
    for layer in network.modules():
        if isinstance(layer, LINEAR_LAYERS):
            hooks.append(layer.register_forward_hook(scale_to_unit_deviation))
        elif _is_batch_norm(layer):
            hooks.append(layer.register_forward_pre_hook(_take_batch_statistics))
    run()
    for hook in hooks:
        hook.remove()


def _is_batch_norm(layer: nn.Module) -> bool:
    return getattr(layer, "running_var", None) is not None


def _vary(parameter: Tensor, name: str, layer: nn.Module) -> None:
    """Replace a constant parameter, which an optimizer could drop or share, unlike a trained one."""
    if "bias" in name:
        parameter.normal_(BATCH_NORM_SHIFT if _is_batch_norm(layer) else 0, 0.1)
    elif parameter.abs().max() > 0.01:
        parameter *= torch.empty_like(parameter).uniform_(0.8, 1.2)
    elif isinstance(layer, LINEAR_LAYERS) or parameter.squeeze().ndim > 1:
        parameter.normal_(0, 0.02)
    else:  # the scale of a residual branch, which training starts at or near zero
        parameter.uniform_(0.1, 0.4)


def _take_batch_statistics(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    channels = inputs[0].transpose(0, 1).flatten(1)
    layer.running_mean.copy_(channels.mean(1))
    layer.running_var.copy_(channels.var(1) + VARIANCE_FLOOR * channels.square().mean())
