"""Checks the factors of a generalized SVD (lemmas `gains-construction` and `ellipsoid-construction`).

For p outputs, U (p, p) is orthogonal and σ (p,) descends. With a *slack* ε in (0, 1), the claim is
‖diag(σ)⁻¹Uᵀ(f(x) − f(x′))‖² ≤ (1 − ε)·‖x − x′‖² on the domain. It makes the lift v well defined.
An *anchored* GSVD claims it for x′ = x₀ alone (lemma `anchored-gsvd`).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph
from certgsvd.core.lipschitz.output import OutputEllipsoid
from certgsvd.core.lipschitz.witness import enclosed_rise, slopes_down
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.definite import diagonal, is_positive_definite
from certgsvd.core.rigor.gram import gram_above
from certgsvd.core.rigor.rounding import down, norm_down, norm_up, up

# Checking a dense U of size p errs by up to p²·2⁻⁵³, which is 7.5e-9 at 8,192 outputs.
MOST_SKEW = 1e-8


@dataclass(frozen=True)
class Factors:
    """‖diag(σ)⁻¹Uᵀ(f(x) − f(x′))‖² ≤ (1 − slack)·‖x − x′‖² for a claim's pairs; ‖UᵀU − I‖ ≤ `skew`."""

    U: Tensor
    sigma: Tensor
    slack: float
    skew: float


@dataclass(frozen=True)
class Witnesses:
    """For each of U's first k columns, two inputs with |Uᵢᵀ(f(x) − f(x′))| ≥ slopeᵢ·‖x − x′‖.

    `pairs` is (2, k, *shape) and `slopes` is (k,). `digits` is the precision that proves them: 0 for float64.
    """

    pairs: Tensor
    slopes: Tensor
    digits: int = 0


def check_gains(gains: Tensor, U: Tensor, sigma: Tensor, slack: float) -> Factors:
    """The factors, if U permutes the outputs and σᵢ ≥ gainᵢ·√(p/(1 − slack)); else ProofFailure.

    `gains` (p,) bounds each output's own Lipschitz constant.
    """
    _check_form(U, sigma, len(gains))
    order = U.argmax(0)
    if len(order.unique()) < len(U) or not torch.equal(U, torch.eye(len(U), dtype=U.dtype)[:, order]):
        raise ProofFailure("U is not a permutation")
    if not (sigma >= up(gains[order] * widening(slack, len(gains)))).all():
        raise ProofFailure("σ is smaller than the outputs' gains allow")
    return Factors(U, sigma, slack, 0.0)


def check_ellipsoid(ellipsoid: OutputEllipsoid, U: Tensor, sigma: Tensor, slack: float) -> Factors:
    """The factors, if scale²·UᵀGGᵀU ⪯ (1 − slack)·diag(σ)² for the ellipsoid's G; else ProofFailure."""
    _check_form(U, sigma, ellipsoid.size)
    identity = torch.eye(len(U), dtype=torch.float64)
    skew = float(norm_up((Ball.exact(U.T) @ Ball.exact(U) - Ball.exact(identity)).magnitude.flatten()))
    if not skew <= MOST_SKEW:
        raise ProofFailure("U is not orthogonal")
    unit = up(ellipsoid.rescaled(identity[0, :1]) * widening(slack))
    # The cap keeps the square finite, and lies far above the ellipsoid's own axes.
    limits = down(down(sigma / unit).clamp(0, 2.0**200).square())
    room = -rotated_gram(ellipsoid, U)
    diagonal(room).copy_(down(diagonal(room) + limits.to(room)))
    if not is_positive_definite(room):
        raise ProofFailure("σ is smaller than the output's ellipsoid allows")
    return Factors(U, sigma, slack, skew)


def check_witnesses(graph: Graph, domain: Domain, U: Tensor, witnesses: Witnesses) -> None:
    """ProofFailure unless the pairs show their slopes in the fitted domain (lemma `sigma-witness`)."""
    pairs = witnesses.pairs.flatten(0, 1).to(graph.device)
    if not domain.contains(pairs).all():
        raise ProofFailure("a witness of σ lies outside the domain")
    try:
        proved = slopes_along(U, enclosed_rise(graph, pairs, witnesses.digits, domain), pairs).cpu()
    except OverflowError as error:
        raise ProofFailure("the witnesses of σ overflow") from error
    if not ((witnesses.slopes >= 0) & (witnesses.slopes <= proved)).all():
        raise ProofFailure("a witness of σ does not show the slope that is claimed for it")


def slopes_along(U: Tensor, rises: Ball, pairs: Tensor) -> Tensor:
    """Lower bounds on the slope of pair i along column i. `pairs` is the firsts, then the seconds."""
    columns = Ball.exact(U.T[: len(rises.mid)].to(pairs))
    return slopes_down((rises * columns).sum(1, keepdim=True), pairs)


def coordinates(factors: Factors, moves: Ball) -> Ball:
    """diag(σ)⁻¹Uᵀ times each row of `moves`, which are differences of outputs."""
    inverse = 1 / factors.sigma.to(moves.mid)
    return (moves @ Ball.exact(factors.U.to(inverse))) * Ball.between(down(inverse), up(inverse))


def least_distances(gaps: Ball, slack: float) -> Tensor:
    """How far apart two inputs at least are, if their coordinates differ by a row of `gaps`.

    That holds for the pairs that the factors are about (lemma `input-distance`). It is 0 after an overflow.
    """
    root = math.nextafter(math.sqrt(math.nextafter(1 - slack, 1)), math.inf)
    lengths = norm_down(gaps.least_magnitude.nan_to_num(0, 0, 0))
    return down(lengths / lengths.new_full((), root)).nan_to_num(0, 0, 0).clamp(min=0)


def rotated_gram(ellipsoid: OutputEllipsoid, U: Tensor) -> Tensor:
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


def widening(slack: float, count: int = 1) -> float:
    """An upper bound on √(count/(1 − slack))."""
    if not 0 < slack < 1:
        raise ProofFailure(f"the slack must lie between 0 and 1, not {slack}")
    quotient = math.nextafter(count / math.nextafter(1 - slack, 0), math.inf)
    return math.nextafter(math.sqrt(quotient), math.inf)
