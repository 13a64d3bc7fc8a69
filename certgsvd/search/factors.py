"""Constructs the U and σ that `core.gsvd` then checks."""

import torch
from torch import Tensor

from certgsvd.core.errors import InputError, ProofFailure
from certgsvd.core.gsvd import Factors, check_ellipsoid, check_gains, rotated_gram, widening
from certgsvd.core.lipschitz.output import OutputEllipsoid
from certgsvd.core.rigor.definite import diagonal

# No σ is below a share of the largest, or below LEAST_SIGMA: the lift divides by it. Multipliers amplify
# the differences between machines, so with them the share is larger.
FLOOR = 2.0**-26
FLOOR_WITH_MULTIPLIERS = 2.0**-17
LEAST_SIGMA = 2.0**-400
# σ is this much larger than needed, so that another machine proves it too.
MARGIN = 2.0**-22


def check_slack(slack: float) -> float:
    if not 1e-12 <= slack <= 1 - 1e-6:
        raise InputError(f"--slack must lie between 1e-12 and 0.999999, not {slack}")
    return float(slack)


def from_gains(gains: Tensor, slack: float) -> Factors:
    """The construction of Brown et al.: U sorts the outputs by gain, and σ = gain·√(p/(1 − slack))."""
    ordered, order = gains.sort(descending=True, stable=True)
    sigma = _floored(ordered * (widening(slack, len(gains)) * (1 + MARGIN)), FLOOR)
    return check_gains(gains, torch.eye(len(gains), dtype=torch.float64)[:, order], sigma, slack)


def from_ellipsoid(ellipsoid: OutputEllipsoid, slack: float, linear: bool) -> Factors:
    """U and σ·√(1 − slack) are the ellipsoid's axes. `linear` says that no multipliers shaped it."""
    if ellipsoid.generators is None:
        U, axes = (
            torch.eye(ellipsoid.size, dtype=torch.float64),
            torch.ones(ellipsoid.size, dtype=torch.float64),
        )
    else:
        generators = ellipsoid.generators.mid
        U = torch.linalg.svd(generators, full_matrices=generators.shape[1] < len(generators)).U.cpu()
        U = U * U.gather(0, U.abs().argmax(0, keepdim=True)).sign()
        axes = diagonal(rotated_gram(ellipsoid, U)).sqrt().flip(0).cummax(0).values.flip(0).cpu()
    sigma = ellipsoid.rescaled(axes) * (widening(slack) * (1 + MARGIN))
    floor = FLOOR if linear else FLOOR_WITH_MULTIPLIERS
    while True:
        try:
            return check_ellipsoid(ellipsoid, U, _floored(sigma.hypot(sigma[0] * floor), floor), slack)
        except ProofFailure:
            if floor > 1:
                raise
            floor *= 16


def _floored(sigma: Tensor, floor: float) -> Tensor:
    if not sigma.isfinite().all():
        raise InputError(
            "the model's bound is past float64's range, so σ cannot be stored; try a higher --effort, "
            "or a smaller domain with --box"
        )
    return sigma.clamp(min=max(float(sigma[0]) * floor, LEAST_SIGMA))
