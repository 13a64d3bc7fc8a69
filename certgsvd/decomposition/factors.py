"""Proved U and σ (lemmas `gains-construction` and `ellipsoid-construction`)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.bounds.output import OutputEllipsoid
from certgsvd.errors import InputError, ProofFailure
from certgsvd.rigor.ball import Ball
from certgsvd.rigor.definite import diagonal, is_positive_definite
from certgsvd.rigor.gram import gram_above
from certgsvd.rigor.rounding import down, norm_up, up

# No σ is below a share of the largest, or below LEAST_SIGMA: the lift divides by it. Multipliers amplify
# the differences between machines, so with them the share is larger.
FLOOR = 2.0**-26
FLOOR_WITH_MULTIPLIERS = 2.0**-17
LEAST_SIGMA = 2.0**-400
# σ is this much larger than needed, so that another machine proves it too.
MARGIN = 2.0**-22
# Checking a dense U of size p errs by up to p²·2⁻⁵³, which is 7.5e-9 at 8,192 outputs.
MOST_SKEW = 1e-8


@dataclass(frozen=True)
class Factors:
    """‖diag(σ)⁻¹Uᵀ(f(x) − f(x′))‖² ≤ (1 − slack)·‖x − x′‖² on the domain, and ‖UᵀU − I‖ ≤ `skew`."""

    U: Tensor
    sigma: Tensor
    slack: float
    skew: float


def check_slack(slack: float) -> float:
    if not 1e-12 <= slack <= 1 - 1e-6:
        raise InputError(f"--slack must lie between 1e-12 and 0.999999, not {slack}")
    return float(slack)


def from_gains(gains: Tensor, slack: float) -> Factors:
    """The construction of Brown et al.: U sorts the outputs by gain, and σ = gain·√(p/(1 − slack))."""
    ordered, order = gains.sort(descending=True, stable=True)
    sigma = _floored(ordered * (_widening(slack, len(gains)) * (1 + MARGIN)), FLOOR)
    return check_gains(gains, torch.eye(len(gains), dtype=torch.float64)[:, order], sigma, slack)


def check_gains(gains: Tensor, U: Tensor, sigma: Tensor, slack: float) -> Factors:
    """The factors, if the outputs' Lipschitz bounds prove them."""
    _check_form(U, sigma, len(gains))
    order = U.argmax(0)
    if len(order.unique()) < len(U) or not torch.equal(U, torch.eye(len(U), dtype=U.dtype)[:, order]):
        raise ProofFailure("U is not a permutation")
    if not (sigma >= up(gains[order] * _widening(slack, len(gains)))).all():
        raise ProofFailure("σ is smaller than the outputs' gains allow")
    return Factors(U, sigma, slack, 0.0)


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
        axes = diagonal(_rotated(ellipsoid, U)).sqrt().flip(0).cummax(0).values.flip(0).cpu()
    sigma = ellipsoid.rescaled(axes) * (_widening(slack) * (1 + MARGIN))
    floor = FLOOR if linear else FLOOR_WITH_MULTIPLIERS
    while True:
        try:
            return check_ellipsoid(ellipsoid, U, _floored(sigma.hypot(sigma[0] * floor), floor), slack)
        except ProofFailure:
            if floor > 1:
                raise
            floor *= 16


def check_ellipsoid(ellipsoid: OutputEllipsoid, U: Tensor, sigma: Tensor, slack: float) -> Factors:
    """The factors, if the ellipsoid proves them."""
    _check_form(U, sigma, ellipsoid.size)
    identity = torch.eye(len(U), dtype=torch.float64)
    skew = float(norm_up((Ball.exact(U.T) @ Ball.exact(U) - Ball.exact(identity)).magnitude.flatten()))
    if not skew <= MOST_SKEW:
        raise ProofFailure("U is not orthogonal")
    unit = up(ellipsoid.rescaled(identity[0, :1]) * _widening(slack))
    # The cap keeps the square finite, and lies far above the ellipsoid's own axes.
    limits = down(down(sigma / unit).clamp(0, 2.0**200).square())
    room = -_rotated(ellipsoid, U)
    diagonal(room).copy_(down(diagonal(room) + limits.to(room)))
    if not is_positive_definite(room):
        raise ProofFailure("σ is smaller than the output's ellipsoid allows")
    return Factors(U, sigma, slack, skew)


def _rotated(ellipsoid: OutputEllipsoid, U: Tensor) -> Tensor:
    """A matrix above UᵀGGᵀU."""
    if ellipsoid.generators is None:
        return gram_above(U.T, U.new_zeros(len(U)))
    rotated = Ball.exact(U.T.to(ellipsoid.generators.mid)) @ ellipsoid.generators
    return gram_above(rotated.mid, norm_up(rotated.rad))


def _check_form(U: Tensor, sigma: Tensor, size: int) -> None:
    if U.shape != (size, size) or sigma.shape != (size,) or not U.dtype == sigma.dtype == torch.float64:
        raise ProofFailure(f"U and σ do not fit the model's {size} outputs")
    if not (sigma.isfinite().all() and (sigma > 0).all() and (sigma.diff() <= 0).all()):
        raise ProofFailure("σ is not a descending list of positive numbers")


def _widening(slack: float, count: int = 1) -> float:
    """An upper bound on √(count/(1 − slack))."""
    if not 0 < slack < 1:
        raise ProofFailure(f"the slack must lie between 0 and 1, not {slack}")
    quotient = math.nextafter(count / math.nextafter(1 - slack, 0), math.inf)
    return math.nextafter(math.sqrt(quotient), math.inf)


def _floored(sigma: Tensor, floor: float) -> Tensor:
    if not sigma.isfinite().all():
        raise InputError(
            "the model's bound is past float64's range, so σ cannot be stored; try a higher --effort, "
            "or a smaller domain with --box"
        )
    return sigma.clamp(min=max(float(sigma[0]) * floor, LEAST_SIGMA))
