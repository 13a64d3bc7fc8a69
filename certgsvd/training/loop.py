"""The optimiser's loop, for hardening and for SVDNets."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress

Batch = TypeVar("Batch")


@dataclass(frozen=True)
class Schedule:
    """AdamW, with a learning rate that rises to `learning_rate` and then falls to nearly 0.

    It rises for the share `warm_up` of the steps. `beta2` is Adam's decay of squared gradients.
    """

    epochs: int = 10
    batch_size: int = 256
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    seed: int = 0
    warm_up: float = 0.3
    beta2: float = 0.999

    def __post_init__(self) -> None:
        if not all(isinstance(count, int) and count > 0 for count in (self.epochs, self.batch_size)):
            raise InputError("epochs and batch_size must be whole numbers, 1 or more")
        if not (0 < self.learning_rate < math.inf and 0 <= self.weight_decay < math.inf):
            raise InputError("learning_rate must be a positive number, and weight_decay 0 or more")


def equal_batches(indices: Tensor, most: int) -> tuple[Tensor, ...]:
    """Their sizes differ by at most 1, since BatchNorm refuses a last batch of one sample."""
    return indices.tensor_split(math.ceil(len(indices) / most))


def epochs(
    model: nn.Module,
    loss: Callable[[Batch, float], Tensor],
    batches: Callable[[], Iterable[Batch]],
    count: int,
    schedule: Schedule,
    progress: Progress,
) -> Iterator[float]:
    """Minimise `loss` of a batch and the share of training that is done. Yields each epoch's mean loss.

    `batches` gives those of one epoch, of which up to `count` are used.
    """
    steps, step = schedule.epochs * count, 0
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, schedule.beta2), weight_decay=schedule.weight_decay, fused=True
    )
    # OneCycleLR divides by zero if it rises for exactly one step.
    rising = schedule.warm_up if schedule.warm_up * steps != 1 else 2 * schedule.warm_up
    rates = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, schedule.learning_rate, total_steps=steps, pct_start=rising
    )
    for epoch in range(1, schedule.epochs + 1):
        losses: list[float] = []
        for batch in itertools.islice(batches(), count):
            step += 1
            optimizer.zero_grad()
            value = loss(batch, step / steps)
            losses.append(value.item())
            if not math.isfinite(losses[-1]):
                raise InputError(
                    f"the loss is {losses[-1]} in epoch {epoch}; lower learning_rate, or scale the data"
                )
            value.backward()
            optimizer.step()
            rates.step()
            progress(f"Epoch {epoch} of {schedule.epochs}, loss {losses[-1]:.3f}", step / steps)
        yield float(torch.tensor(losses).mean())
