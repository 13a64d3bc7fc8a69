"""The training loop of an SVDNet, which serves any other module too."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from certgsvd.core.options import Progress, silent
from certgsvd.frontends.pytorch.isolation import private_randomness
from certgsvd.training.loop import Schedule, epochs, equal_batches


def train(
    model: nn.Module,
    loss: Callable[[Tensor], Tensor],
    count: int,
    schedule: Schedule,
    progress: Progress = silent,
) -> list[float]:
    """Minimise `loss`, a function of a batch's indices below `count`. Returns each epoch's mean loss.

    The model is left in eval mode, and with its earlier weights if training fails.
    """
    before = copy.deepcopy(model.state_dict())
    parts = math.ceil(count / schedule.batch_size)

    def batches() -> tuple[Tensor, ...]:
        return equal_batches(torch.randperm(count), schedule.batch_size)

    try:
        with private_randomness(schedule.seed), torch.enable_grad():
            return list(
                epochs(model.train(), lambda batch, _: loss(batch), batches, parts, schedule, progress)
            )
    except Exception:
        model.load_state_dict(before)
        raise
    finally:
        model.zero_grad()
        model.eval()
