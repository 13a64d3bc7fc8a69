"""Finds, for a batch at once, the radius at which a bound on the margins stops being positive."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# For some samples and a radius for each, the largest share of a margin that the bound gives up.
Loss = Callable[[Tensor, Tensor], Tensor]

MOST_TRIALS = 24
TOLERANCE = 1.001
LARGEST_JUMP = math.log(1e3)
# Stands in for infinity, where the class holds everywhere.
LARGEST_RADIUS = 1e12
# A sample that has failed this often is tried at about 0, where rounding alone may use up its margin.
PATIENCE, LEAST_RADIUS = 4, 1e-72


def largest_radii(
    loss: Loss, start: Tensor, floor: Tensor, ceiling: Tensor, tolerance: float = TOLERANCE
) -> Tensor:
    """For each sample, the largest radius tried with a loss below 1, or else 0. Its trials begin at `start`.

    They end once the root of loss = 1 is bracketed to that factor, between `floor` and `ceiling`. The loss
    grows roughly like a power of the radius, so secants run through logarithms.
    """
    low, high, step = floor.log(), ceiling.clamp(max=LARGEST_RADIUS).log(), math.log(tolerance)
    at, best = torch.maximum(start.log(), low + step).minimum(high), torch.zeros_like(floor)
    last, last_miss = torch.full_like(at, math.nan), torch.full_like(at, math.nan)
    for trial in range(MOST_TRIALS):
        if trial == PATIENCE and len(samples := (low.isneginf() & high.isfinite()).nonzero()[:, 0]):
            hopeless = samples[~(loss(samples, torch.full_like(at[samples], LEAST_RADIUS)) < 1)]
            high[hopeless] = -math.inf
        samples = (high - low > 1.01 * step).nonzero()[:, 0]
        if not len(samples):
            break
        miss = torch.full_like(at, math.nan)
        miss[samples] = (
            loss(samples, at[samples].exp()).clamp(min=0).log().nan_to_num(math.inf, math.inf, -math.inf)
        )
        low, high = torch.where(miss < 0, at, low), torch.where(miss >= 0, at, high)
        best = torch.where(miss < 0, at.exp(), best)
        power = ((miss - last_miss) / (at - last)).nan_to_num(2.0, 2.0, 2.0).clamp(0.5, 64)
        # Aiming a little past the root closes the bracket from both sides.
        aim = at - (miss / power).clamp(-LARGEST_JUMP, LARGEST_JUMP) - miss.sign() * step / 2
        halfway = (low + high) / 2
        stalls = (aim <= low) | (aim >= high) | (trial % 4 == 3 and trial > 4)
        aim = torch.where(stalls & halfway.isfinite(), halfway, aim.minimum(high))
        last, last_miss, at = at, miss, aim
    return best
