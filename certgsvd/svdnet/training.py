"""The training loop of an SVDNet, which serves any other module too."""

import contextlib
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress
from certgsvd.frontends.pytorch.isolation import private_randomness
from certgsvd.progress import progress_bar


@dataclass(frozen=True)
class Schedule:
    """AdamW, with a learning rate that rises to `learning_rate` and then falls to nearly 0."""

    epochs: int = 10
    batch_size: int = 256
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    seed: int = 0

    def __post_init__(self) -> None:
        if not all(isinstance(count, int) and count > 0 for count in (self.epochs, self.batch_size)):
            raise InputError("epochs and batch_size must be whole numbers, 1 or more")
        if not (0 < self.learning_rate < math.inf and 0 <= self.weight_decay < math.inf):
            raise InputError("learning_rate must be a positive number, and weight_decay 0 or more")


def train(
    model: nn.Module,
    loss: Callable[[Tensor], Tensor],
    count: int,
    schedule: Schedule,
    progress: Progress | None = None,
) -> list[float]:
    """Minimise `loss`, a function of a batch's indices below `count`. Returns each epoch's mean loss.

    The model is left in eval mode, and with its earlier weights if training fails. Without `progress`,
    a terminal shows a bar.
    """
    before = copy.deepcopy(model.state_dict())
    bar = progress_bar("Training") if progress is None else contextlib.nullcontext(progress)
    try:
        with bar as shown, private_randomness(schedule.seed), torch.enable_grad():
            return _epochs(model.train(), loss, count, schedule, shown)
    except Exception:
        model.load_state_dict(before)
        raise
    finally:
        model.zero_grad()
        model.eval()


def _epochs(
    model: nn.Module, loss: Callable[[Tensor], Tensor], count: int, schedule: Schedule, progress: Progress
) -> list[float]:
    # Batches of equal size: BatchNorm refuses a last batch of one sample.
    batches = math.ceil(count / schedule.batch_size)
    steps = schedule.epochs * batches
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=schedule.weight_decay, fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, schedule.learning_rate, total_steps=steps)
    losses: list[float] = []
    for epoch in range(schedule.epochs):
        for batch in torch.randperm(count).tensor_split(batches):
            optimizer.zero_grad()
            value = loss(batch)
            losses.append(value.item())
            if not math.isfinite(losses[-1]):
                raise InputError(
                    f"the loss is {losses[-1]} in epoch {epoch + 1}, so training is undone; "
                    "lower learning_rate, or scale the data"
                )
            value.backward()
            optimizer.step()
            rates.step()
            progress(f"Epoch {epoch + 1} of {schedule.epochs}, loss {losses[-1]:.3f}", len(losses) / steps)
    return torch.tensor(losses).view(schedule.epochs, batches).mean(1).tolist()
