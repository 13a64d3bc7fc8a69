"""Losses that trade a model's fit against an estimate of its L2 Lipschitz constant."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.options import checked_number


@public
def margin_loss(logits: Tensor, labels: Tensor, estimate: Tensor | float, eps: float) -> Tensor:
    """The mean cross-entropy after every margin has lost what a step of L2 length `eps` can take from it.

    For `logits` (batch, classes) and class numbers (batch,), each rival gains √2·eps·estimate. One logit,
    or several with `labels` of 0 and 1 in the same shape, each move eps·estimate towards the wrong side of 0.
    """
    reach = checked_number(eps, "eps") * estimate
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if logits.shape == labels.shape or logits.shape == (*labels.shape, 1):
        wanted = labels.reshape_as(logits).to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits - (2 * wanted - 1) * reach, wanted)
    if logits.ndim != 2 or labels.shape != logits.shape[:1] or labels.is_floating_point():
        raise InputError(
            f"logits of shape {tuple(logits.shape)} need a whole class number for each sample, or 0 and 1 "
            f"in their own shape, but the labels are {labels.dtype} of shape {tuple(labels.shape)}"
        )
    rivals = torch.arange(logits.shape[1], device=logits.device) != labels[:, None]
    return F.cross_entropy(logits + math.sqrt(2) * reach * rivals, labels.long())


@public
def lipschitz_penalty(estimate: Tensor, limit: float) -> Tensor:
    """log(estimate/limit) above the limit, and 0 below it. Add a multiple of it to any loss.

    With a large enough multiple, the least loss lies at the limit and not beyond it.
    """
    if not checked_number(limit, "the limit"):
        raise InputError("the limit must be above 0: only a constant function has a constant of 0")
    return (estimate / limit).clamp(min=1).log()
