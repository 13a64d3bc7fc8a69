"""The losses of `harden`. Each tightens its demand over the first half of training, from what holds now."""

import math
from dataclasses import dataclass

from torch import Tensor

from certgsvd.training.losses import lipschitz_penalty
from certgsvd.training.tasks import Fit

RAMP = 0.5
# About what a trained classifier's logits can lose before its loss says nothing but "shrink everything".
USUAL_MARGIN = 4.0
# The penalty's weight grows by this share at each step above the aim, and falls by it at each step below.
WEIGHT_RATE, LEAST_WEIGHT, MOST_WEIGHT = 0.05, 1e-3, 1e3


@dataclass
class Margins:
    """Margins that withstand a step of length `eps`. `start` is the estimate before training."""

    fit: Fit
    eps: float
    start: float

    def __call__(self, outputs: Tensor, targets: Tensor, estimate: Tensor, done: float) -> Tensor:
        # An ordinary network's constant must fall by decades, so its share of eps rises geometrically.
        ramp, first = min(done / RAMP, 1), USUAL_MARGIN / max(self.eps * self.start, USUAL_MARGIN)
        return self.fit.loss(outputs, targets, estimate, self.eps * ramp * first ** (1 - ramp))


@dataclass
class UnderLimit:
    """The best fit with an estimate of at most `aim`, by a penalty whose weight is found by dual ascent.

    The fit's loss is counted in that `unit`, so that the weight does not depend on the targets' own.
    """

    fit: Fit
    unit: float
    aim: float
    start: float
    weight: float = 1.0

    def __call__(self, outputs: Tensor, targets: Tensor, estimate: Tensor, done: float) -> Tensor:
        ramp = min(done / RAMP, 1)
        penalty = lipschitz_penalty(estimate, self.aim**ramp * max(self.start, self.aim) ** (1 - ramp))
        change = math.exp(WEIGHT_RATE if penalty > 0 else -WEIGHT_RATE)
        self.weight = min(max(self.weight * change, LEAST_WEIGHT), MOST_WEIGHT)
        return self.fit.loss(outputs, targets) / self.unit + self.weight * penalty
