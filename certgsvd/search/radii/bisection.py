"""Finds, for a batch at once, the radius at which a bound on the margins stops being positive."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

MOST_PROBES = 24
TOLERANCE = 1.003
LARGEST_JUMP = math.log(1e3)
# Stands in for infinity, where the class holds everywhere.
LARGEST_RADIUS = 1e12
# A sample that has failed this often is tried at about 0, where rounding alone may use up its margin.
PATIENCE, LEAST_RADIUS = 4, 1e-72


def bisect(used: Callable[[Tensor, Tensor], Tensor], start: Tensor, floor: Tensor, ceiling: Tensor) -> None:
    """Call `used(samples, radii)` until the root of each sample's share = 1 is bracketed closely.

    It returns the share of the margin that the bound gives up, which grows roughly like a power of the
    radius: so secants run through logarithms. The root is sought between `floor` and `ceiling`.
    """
    low, high, step = floor.log(), ceiling.clamp(max=LARGEST_RADIUS).log(), math.log(TOLERANCE)
    at = torch.maximum(start.log(), low + step).minimum(high)
    last, last_miss = torch.full_like(at, math.nan), torch.full_like(at, math.nan)
    for probe in range(MOST_PROBES):
        if probe == PATIENCE and len(samples := (low.isneginf() & high.isfinite()).nonzero()[:, 0]):
            hopeless = samples[~(used(samples, torch.full_like(at[samples], LEAST_RADIUS)) < 1)]
            high[hopeless] = -math.inf
        samples = (high - low > 1.01 * step).nonzero()[:, 0]
        if not len(samples):
            return
        miss = torch.full_like(at, math.nan)
        miss[samples] = (
            used(samples, at[samples].exp()).clamp(min=0).log().nan_to_num(math.inf, math.inf, -math.inf)
        )
        low, high = torch.where(miss < 0, at, low), torch.where(miss >= 0, at, high)
        power = ((miss - last_miss) / (at - last)).nan_to_num(2.0, 2.0, 2.0).clamp(0.5, 64)
        # Aiming a little past the root closes the bracket from both sides.
        aim = at - (miss / power).clamp(-LARGEST_JUMP, LARGEST_JUMP) - miss.sign() * step / 2
        halfway = (low + high) / 2
        stalls = (aim <= low) | (aim >= high) | (probe % 4 == 3 and probe > 4)
        aim = torch.where(stalls & halfway.isfinite(), halfway, aim.minimum(high))
        last, last_miss, at = at, miss, aim
