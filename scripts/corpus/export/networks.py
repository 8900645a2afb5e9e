"""The PyTorch networks that the corpus defines itself."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn

from scripts.corpus.inputs.ranking import VOCABULARY


@torch.no_grad()
def keep_activations_near_one(network: nn.Module, example: Tensor) -> None:
    """Seed each convolution's weights, scaled so that its output on `example` has unit deviation."""

    def rescale(layer: nn.Module, _inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        deviation = output.std()
        layer.weight /= deviation
        layer.bias /= deviation
        return output / deviation

    hooks = []
    for layer in network.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d | nn.ConvTranspose2d):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.normal_(layer.bias, std=0.1)
            hooks.append(layer.register_forward_hook(rescale))
    network.eval()(example)
    for hook in hooks:
        hook.remove()


class UNet(nn.Module):
    """The classic U-Net with padded convolutions, at half its width."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), classes: int = 4) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._block(a, b) for a, b in pairwise((3, *widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in pairwise(widths[::-1]))
        self.up = nn.ModuleList(self._block(2 * b, b) for b in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(a: int, b: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.Conv2d(b, b, 3, padding=1), nn.ReLU()
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], dim=1))
        return self.head(x)


class _Residual(nn.Module):
    def __init__(self, a: int, b: int) -> None:
        super().__init__()
        stride = b // a
        self.conv1, self.bn1 = nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b)
        self.conv2, self.bn2 = nn.Conv2d(b, b, 3, 1, 1, bias=False), nn.BatchNorm2d(b)
        projection = [nn.Conv2d(a, b, 1, stride, bias=False), nn.BatchNorm2d(b)] if a != b else []
        self.downsample = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Sequential):
    """Named to take timm's weights. timm itself would bring torchvision along."""

    def __init__(self) -> None:
        stages = {
            f"layer{number}": nn.Sequential(_Residual(a, b), _Residual(b, b))
            for number, (a, b) in enumerate(pairwise((64, 64, 128, 256, 512)), start=1)
        }
        super().__init__(
            OrderedDict(
                conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
                bn1=nn.BatchNorm2d(64),
                act1=nn.ReLU(),
                maxpool=nn.MaxPool2d(3, 2, 1),
                **stages,
                pool=nn.AdaptiveAvgPool2d(1),
                flatten=nn.Flatten(),
                fc=nn.Linear(512, 1000),
            )
        )


def espcn(scale: int = 3) -> nn.Module:
    """The sub-pixel network for super-resolution, with a PRelu slope for each channel."""
    layers = []
    for a, b, kernel in (3, 64, 5), (64, 64, 3), (64, 32, 3):
        layers += [nn.Conv2d(a, b, kernel, padding=kernel // 2), nn.PReLU(b)]
    return nn.Sequential(*layers, nn.Conv2d(32, 3 * scale**2, 3, padding=1), nn.PixelShuffle(scale))


def _mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Ranker(nn.Module):
    """Two towers and a head. Self-attention over the user's history is nearly all of the arithmetic."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.users, self.categories = nn.Embedding(VOCABULARY, 32), nn.Embedding(VOCABULARY, 16)
        self.items = nn.Embedding(VOCABULARY, width)
        self.history = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.user_tower = nn.Sequential(_mlp(32 + 4 * 16 + width + 32, 1024, 512, 128), nn.LayerNorm(128))
        self.item_tower = _mlp(width + 16, 64, 64)
        self.head = _mlp(128 + 64, 128, 32, 1)

    def forward(
        self,
        user_id: Tensor,
        user_categories: Tensor,
        user_history: Tensor,
        user_dense: Tensor,
        item_id: Tensor,
        item_dense: Tensor,
    ) -> Tensor:
        padding = user_history == 0
        history = self.history(self.items(user_history), src_key_padding_mask=padding)
        weights = (~padding).float().unsqueeze(-1)
        interests = (history * weights).sum(1) / weights.sum(1).clamp(min=1)
        categories = self.categories(user_categories).view(user_categories.size(0), -1)
        user = self.user_tower(torch.cat([self.users(user_id), categories, interests, user_dense], dim=1))
        item = self.item_tower(torch.cat([self.items(item_id), item_dense], dim=1))
        return self.head(torch.cat([user, item], dim=1)).sigmoid()
