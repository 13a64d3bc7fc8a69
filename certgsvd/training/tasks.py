"""What a model's outputs are trained towards, and how well they fit it."""

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph.graph import Graph
from certgsvd.core.options import Task
from certgsvd.frontends.labels import as_labels
from certgsvd.training.logits import as_logits
from certgsvd.training.losses import margin_loss


def evident_task(y: Tensor | None, outputs: int) -> Task:
    """Classification if the labels can be read as classes."""
    with contextlib.suppress(InputError):
        if y is not None and as_labels(y, len(y), outputs).unique().numel() > 1:
            return Task.CLASSIFY
    return Task.REGRESSION


@dataclass(frozen=True)
class Fit:
    """A task for a model with that graph. Outputs are (batch, size)."""

    task: Task
    graph: Graph

    def targets(self, y: Tensor) -> Tensor:
        """From labels as they are stored."""
        size = self.graph.output.size
        if self.task is not Task.REGRESSION:
            return as_labels(y, len(y), size, self.task is Task.MULTILABEL)
        if y[0].numel() != size or not y.isfinite().all():
            raise InputError(
                f"a regression needs {size} finite targets for each sample, one for each output, and the "
                f"data's have shape {tuple(y.shape[1:])}; if they are classes, pass --task classify"
            )
        return y.reshape(len(y), size)

    def predictions(self, outputs: Tensor) -> Tensor:
        """In the form of targets."""
        if self.task is Task.REGRESSION:
            return outputs
        logits = as_logits(self.graph, outputs)
        if self.task is Task.MULTILABEL:
            return (logits > 0).long()
        return (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)

    def loss(self, outputs: Tensor, targets: Tensor, estimate: Tensor | float = 0, eps: float = 0) -> Tensor:
        if self.task is Task.REGRESSION:
            return F.mse_loss(outputs, targets.to(outputs.dtype))
        return margin_loss(as_logits(self.graph, outputs), targets, estimate, eps)

    def unit(self, targets: Tensor) -> float:
        """About the loss of a model that ignores its input."""
        return (self.task is Task.REGRESSION and float(targets.double().var(0, correction=0).mean())) or 1.0

    def score(self, outputs: Tensor, targets: Tensor) -> float:
        """A regression's root mean squared error, or else the share of samples that are right."""
        if self.task is Task.REGRESSION:
            return float(self.loss(outputs, targets).sqrt())
        right = (self.predictions(outputs) == targets).reshape(len(targets), -1).all(1)
        return float(right.mean(dtype=torch.float64))
