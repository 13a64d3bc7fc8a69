"""Flags perturbed inputs by where their lift points, and measures how well that works."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.analyses.gsvd.lift import Decomposition
from certgsvd.blackbox.decision import Decision
from certgsvd.blackbox.estimation import ANCHOR_QUERIES, estimate, head_shares
from certgsvd.blackbox.queries import BlackBox
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import as_numbers
from certgsvd.core.rigor.machine import repeatable
from certgsvd.display import Displayed
from certgsvd.frontends.data.streams import stacked

FOLDS, LEAST_PERTURBED = 5, 10
# Distances are computed for about this many pairs at a time.
PAIRS = 2**22


class Detector:
    """Scores an input by how far its lift points from that of the nearest clean sample.

    `svd` is any GSVD f(x) = f(x₀) + UΣv(x) with p outputs, and `clean` is (samples, *shape). The score is a
    distance between heads. A head is the first p entries of the lift v(x)/‖v(x)‖: how far each output has
    moved for each unit of distance from the anchor x₀.
    """

    @public
    def __init__(self, svd: Decomposition, clean: Any) -> None:
        self.svd, self.heads = svd, head_shares(svd, stacked(clean)[0]).detach()

    def score(self, x: Any) -> Tensor:
        """The scores (batch,) of x (batch, *shape). Higher is more suspect. Each input is scored alone."""
        parts = head_shares(self.svd, x).detach().split(max(PAIRS // len(self.heads), 1))
        return torch.cat([torch.cdist(part, self.heads).amin(1) for part in parts])


@dataclass(frozen=True, eq=False)
class Roc:
    """The scores of clean and of perturbed inputs."""

    clean: Tensor
    perturbed: Tensor

    @property
    def curve(self) -> tuple[Tensor, Tensor]:
        """The shares of clean and of perturbed inputs that are flagged, as the threshold falls."""
        thresholds = torch.cat([self.clean, self.perturbed]).unique().flip(0)

        def flagged(scores: Tensor) -> Tensor:
            below = torch.searchsorted(scores.sort().values, thresholds).double()
            return torch.nn.functional.pad(1 - below / len(scores), (1, 0))

        return flagged(self.clean), flagged(self.perturbed)

    @property
    def auc(self) -> float:
        false_alarms, hits = self.curve
        return float(torch.trapezoid(hits, false_alarms))


@dataclass(frozen=True, eq=False, repr=False)
class Detection(Displayed):
    """The lift's score, and as a baseline one that needs no GSVD: a small gap between the top two outputs."""

    lift: Roc
    margin: Roc
    queries: int


@public
@repeatable()
@torch.no_grad()
def detection(
    function: Any, x: Any, perturbed: Any, index: Any, *, threshold: float | None = None, seed: int = 0
) -> Detection:
    """How well a `Detector` tells perturbed inputs from clean ones, as cross-validated ROC curves.

    `x` is (samples, *shape), `perturbed` is (count, *shape), and `perturbed[i]` was made from `x[index[i]]`.
    A perturbed input and its original are scored by a GSVD and a detector fitted without either. One output
    means class 1 above `threshold`.
    """
    x, perturbed = stacked(x)[0], stacked(perturbed)[0]
    as_numbers(index, "the index")
    model = BlackBox(function, x)
    x, index = model.samples(x), torch.as_tensor(index)
    if index.ndim != 1 or len(index.unique()) < LEAST_PERTURBED:
        raise InputError(f"a ROC curve needs perturbed copies of at least {LEAST_PERTURBED} samples")
    perturbed = model.samples(perturbed, "the perturbed data")
    if index.is_floating_point() or len(index) != len(perturbed) or index.min() < 0 or index.max() >= len(x):
        raise InputError("give, for each perturbed input, the number of the sample that it was made from")
    # Copies of one sample share a fold, or the detector would know the original after all.
    distinct, kinds = x.flatten(1).unique(dim=0, return_inverse=True)
    if len(distinct) < LEAST_PERTURBED:
        raise InputError(f"a ROC curve needs at least {LEAST_PERTURBED} different samples")
    folds = (torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed)) % FOLDS)[kinds]
    pairs = x[index], perturbed
    scores = x.new_zeros(2, len(index))
    for fold in folds[index].unique():
        known, tested = x[folds != fold], folds[index] == fold
        svd = estimate(model, known, known.mean(0), held_out=0, queries=len(known) + ANCHOR_QUERIES)
        detector = Detector(svd, known)
        scores[:, tested] = torch.stack([detector.score(side[tested]) for side in pairs])
    outputs = [model.finite(side, index) for side in pairs]
    decision = Decision.of(outputs[0], threshold)
    closeness = [decision.scores(side).topk(2).values.diff()[:, 0] for side in outputs]
    return Detection(Roc(*scores), Roc(*closeness), model.queries)
