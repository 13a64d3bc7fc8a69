"""What a GSVD says about bias: how concentrated its spectrum is, and where each class's energy lies."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from certgsvd.analyses.gsvd.lift import Decomposition, lengths
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import as_batch
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import repeatable
from certgsvd.display import Displayed
from certgsvd.frontends.data.streams import stacked
from certgsvd.frontends.labels import as_labels
from certgsvd.svdnet.module import as_decomposition

BATCH = 256


@dataclass(frozen=True, eq=False, repr=False)
class Bias(Displayed):
    """What `certgsvd.bias` returns. All but `sigma` and `left_out` have one entry for each class.

    A share is a mean over the class's samples, of a part of ‖v‖² divided by all of it. `left_out` counts
    the samples at the anchor, which have no energy to share.
    """

    sigma: Tensor
    classes: Tensor
    count: Tensor
    null_share: Tensor
    leading_share: Tensor
    left_out: int

    @property
    def effective_rank(self) -> float:
        """exp of the entropy of σ/Σσ: 1 if one direction has it all, p if σ is flat."""
        shares = self.sigma / self.sigma[0]
        return float(torch.special.entr(shares / shares.sum()).sum().exp())

    @property
    def sigma_ratio(self) -> float:
        """σ₁/σ₂, which is infinite at rank 1."""
        return float(self.sigma[0] / self.sigma[1]) if len(self.sigma) > 1 else math.inf


@public
@repeatable()
@torch.no_grad()
def bias(svd: nn.Module, x: Any, y: Any = None, *, progress: Progress = silent) -> Bias:
    """How concentrated the spectrum of f(x) = f(x₀) + UΣv(x) is, and where each class's energy ‖v‖² lies.

    `x` is (samples, *shape), and `y` (samples,) numbers any groups, by default the predicted classes. Of a
    lift v, the null share is the part of ‖v‖² that Σ sends to 0, and the leading share is v₁²/‖v‖².
    """
    svd, (x, y) = as_decomposition(svd), stacked(x, y)
    x = as_batch(x, tuple(svd.anchor.shape), "the data")
    if not len(x):
        raise InputError("there are no samples to measure")
    if not svd.sigma[0] > 0:
        raise InputError("the model's output is constant, so it has no leading direction; train it first")
    if y is None and len(svd.sigma) == 1:
        raise InputError("the model has one output, which names no class by itself; give labels")
    labels = None if y is None else as_labels(y, len(x), None)
    pieces = []
    for start in range(0, len(x), BATCH):
        progress("Lifting the samples", start / len(x))
        pieces.append(_measured(svd, x[start : start + BATCH]))
    shares, predicted, moved = (torch.cat(column).cpu() for column in zip(*pieces, strict=True))
    if not moved.any():
        raise InputError("every sample is the anchor, so none has energy; give other samples")
    labels = (predicted if labels is None else labels)[moved]
    classes, position, count = labels.unique(return_inverse=True, return_counts=True)
    means = shares.new_zeros(len(classes), 2).index_add(0, position, shares[moved]) / count[:, None]
    return Bias(svd.sigma.cpu(), classes, count, means[:, 0], means[:, 1], int((~moved).sum()))


def _measured(svd: Decomposition, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's null and leading share, its predicted class, and whether it differs from the anchor."""
    v = svd.lift(x)
    length = lengths(v)
    shares = (torch.cat([lengths(svd.null_space(v)), v[:, :1]], 1) / length).square()
    return shares, svd.output(v).argmax(1), length[:, 0] > 0
