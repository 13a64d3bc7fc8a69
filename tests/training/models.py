"""Small modules that hold, between them, every way in which a weight reaches the graph."""

import torch
from torch import nn
from torch.nn.utils import parametrizations


class Residual(nn.Module):
    """A skip, BatchNorm, both pools and a smooth activation, on 1×6×6."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.GELU())
        self.head = nn.Sequential(
            nn.MaxPool2d(2), nn.AvgPool2d(2, 1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(12, 3)
        )

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.branch(x))


class Reparametrised(nn.Module):
    """Computed, tied and transposed weights, a learnt slope and a learnt scale, on 5 inputs."""

    def __init__(self):
        super().__init__()
        self.first = parametrizations.weight_norm(nn.Linear(5, 6))
        self.slope = nn.PReLU(6)
        self.tied = nn.Parameter(torch.randn(6, 4))
        self.log_scale = nn.Parameter(torch.zeros(6))

    def forward(self, x):
        x = torch.tanh(self.slope(self.first(x)) @ self.tied)
        return (x @ self.tied.T) * self.log_scale.exp()


def mlp(inputs=2, outputs=3):
    return nn.Sequential(
        nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, outputs)
    )
