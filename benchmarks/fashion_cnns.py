"""Two small convolutional classifiers of Fashion-MNIST, with no layer that is made for robustness."""

import torch.nn.functional as F
from torch import Tensor, nn

from certgsvd.svdnet.training import Schedule, train


def convnet() -> nn.Module:
    """Ten logits from 1×28×28 pixels in [0, 1]."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def _normalized(inputs: int, outputs: int, taps: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    """ResNet's basic block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first, second = _normalized(inputs, outputs, 3, stride), _normalized(outputs, outputs, 3, 1)
        self.branch = nn.Sequential(*first, nn.ReLU(), *second)
        self.skip = nn.Sequential(*_normalized(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.skip(x) + self.branch(x))


def resnet() -> nn.Module:
    """The same task, with two residual blocks and BatchNorm."""
    return nn.Sequential(
        *(*_normalized(1, 12, 5, 2), nn.ReLU(), Block(12, 24, 2), Block(24, 24, 1), nn.Flatten()),
        *(nn.Linear(24 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def train_plainly(module: nn.Module, x: Tensor, y: Tensor, epochs: int) -> None:
    train(module, lambda batch: F.cross_entropy(module(x[batch]), y[batch]), len(x), Schedule(epochs))
