"""Proved U and σ from coordinate gains (lemma `gains-construction`)."""

import math

import torch
from torch import Tensor

from certgsvd.decomposition.certified import Factors
from certgsvd.errors import InputError
from certgsvd.rigor.rounding import up

# No σ is smaller than this share of the largest, or than LEAST_SIGMA: the lift divides by it.
FLOOR = 2.0**-26
LEAST_SIGMA = 2.0**-400


def from_gains(gains: Tensor, slack: float) -> Factors:
    """The construction of Brown et al.: U sorts the outputs by gain, and σ = gain·√(p/(1 − slack))."""
    ordered, order = gains.sort(descending=True, stable=True)
    sigma = _floored(up(ordered * widening(slack, len(gains))))
    return Factors(torch.eye(len(gains), dtype=torch.float64)[:, order], sigma, slack, 0.0)


def widening(slack: float, count: int = 1) -> float:
    """An upper bound on √(count/(1 − slack))."""
    quotient = math.nextafter(count / math.nextafter(1 - slack, 0), math.inf)
    return math.nextafter(math.sqrt(quotient), math.inf)


def _floored(sigma: Tensor) -> Tensor:
    if not sigma.isfinite().all():
        raise InputError(
            "the model's bound is past float64's range, so σ cannot be stored; try a higher --effort, "
            "or a smaller domain with --box"
        )
    return sigma.clamp(min=max(float(sigma[0]) * FLOOR, LEAST_SIGMA))
