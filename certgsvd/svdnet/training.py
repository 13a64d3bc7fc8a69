"""The training loop of an SVDNet, which serves any other module too."""

import contextlib
import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from certgsvd.core.options import Progress
from certgsvd.frontends.pytorch.isolation import private_randomness
from certgsvd.progress import progress_bar
from certgsvd.training.loop import Schedule, epochs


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
    # Batches of equal size: BatchNorm refuses a last batch of one sample.
    parts = math.ceil(count / schedule.batch_size)

    def batches() -> tuple[Tensor, ...]:
        return torch.randperm(count).tensor_split(parts)

    try:
        with bar as shown, private_randomness(schedule.seed), torch.enable_grad():
            return list(epochs(model.train(), lambda batch, _: loss(batch), batches, parts, schedule, shown))
    except Exception:
        model.load_state_dict(before)
        raise
    finally:
        model.zero_grad()
        model.eval()
