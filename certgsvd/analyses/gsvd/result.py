"""The GSVD of a network whose σ is proved large enough for every input of the domain."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from certgsvd.analyses.gsvd.distances import Coordinates, Distances, coordinates_of, distances_to
from certgsvd.analyses.gsvd.lift import Decomposition
from certgsvd.calls import public
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import AnchoredGSVDClaim, GSVDClaim
from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.errors import InputError
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.domain import Domain, as_batch
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.gsvd import Factors, Witnesses
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.core.rigor.scalar import ONE, UpperBound
from certgsvd.options import checked_number
from certgsvd.storage.certificates import Certifiable
from certgsvd.storage.contents import new_certificate
from certgsvd.vectors import unit

# Inputs this close to a ball's surface count as inside it: a point on it cannot be stored exactly.
SURFACE_TOLERANCE = 1e-12


class _Evaluator:
    """The network on whichever device the inputs are, so that the module can be moved."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __call__(self, x: Tensor) -> Tensor:
        if self.graph.device != x.device:
            self.graph = self.graph.to(x.device)
        return evaluate(self.graph, x)


class CertifiedGSVD(Decomposition, Certifiable):
    """What `GSVD` and `AnchoredGSVD` share: all that needs only the pairs (x, x₀)."""

    certified = True
    anchored: bool

    def __init__(
        self,
        network: Network,
        domain: Domain,
        anchor: Tensor,
        factors: Factors,
        claim: GSVDClaim | AnchoredGSVDClaim,
        evidence: Evidence,
        witnesses: Witnesses | None = None,
        notes: tuple[str, ...] = (),
    ) -> None:
        U, sigma = factors.U.cpu(), factors.sigma.cpu()
        super().__init__(_Evaluator(network.graph), anchor.cpu(), U, sigma, factors.slack)
        self.network, self.domain, self.witnesses = network, domain, witnesses
        self.construction = claim.construction if isinstance(claim, GSVDClaim) else "ellipsoid"
        self.objective, self._claim, self._factors = claim.objective, claim, factors
        self.orthogonality_error, self.evidence, self.notes = factors.skew, evidence, notes

    @property
    def sigma_witness(self) -> Tensor:
        """The slope that a pair of inputs shows along each column of U, as (p,): 0 where there is no pair.

        No σᵢ·√(1 − slack) can be below it, for this U.
        """
        slopes = self.witnesses.slopes if self.witnesses else torch.zeros(0, dtype=torch.float64)
        return nn.functional.pad(slopes, (0, len(self.sigma) - len(slopes))).to(self.sigma.device)

    @property
    def directions(self) -> Tensor:
        """The input directions (pairs, *shape): each witness's difference, with length 1."""
        if not self.witnesses:
            return self.anchor.new_zeros(0, *self.anchor.shape)
        first, second = self.witnesses.pairs.to(self.anchor)
        rises = ((self.function(first) - self.function(second)) * self.U.T[: len(first)]).sum(1)
        return unit(first - second) * per_sample(1 - 2 * (rises < 0).to(first), first)

    @public
    @standard_settings()
    @torch.no_grad()
    def distance_to(self, y: Any, tolerance: float | None = None) -> Distances:
        """Bracket the least that the input must move from the anchor to give each output y (count, p).

        An output counts if each entry is within `tolerance` of y's: by default 1e-9 of the largest entry.
        """
        tolerance = None if tolerance is None else checked_number(tolerance, "the tolerance")
        targets = self._rows(y, (len(self.sigma),), "the target")
        return distances_to(*self._proved(), targets, tolerance)

    def certificate(self) -> Certificate:
        self._require_unrounded()
        tensors, claim = {"U": self.U, "sigma": self.sigma, "anchor": self.anchor}, self._claim
        if self.witnesses:
            tensors |= {"witness": self.witnesses.pairs, "sigma_witness": self.witnesses.slopes}
            counts = {"witnesses": len(self.witnesses.slopes), "digits": self.witnesses.digits}
            claim = claim.model_copy(update=counts)
        return new_certificate(self.network, self.domain, claim, tensors, self.evidence, self.notes)

    def _admitted(self, share: Tensor, x: Tensor) -> Tensor:
        self._require_domain(x.detach().cpu(), SURFACE_TOLERANCE)
        # Only rounding can pass the proved limit: very near the anchor, or along a tiny σ. What is cut
        # off is taken from the smallest σ first, where it changes the output least.
        squares = share.detach().clamp(-1, 1).square()
        room = (1 - self.slack - (squares.cumsum(1) - squares)).clamp(min=0).sqrt()
        return torch.where(share.abs() <= room, share, share.detach().clamp(-room, room))

    def _require_domain(self, x: Tensor, tolerance: float) -> None:
        box, within = self.domain, self.domain.within
        wider = Domain(box.low, box.high, box.center, within and within * (1 + tolerance))
        outside = int((~wider.contains(x)).sum())
        if outside:
            raise InputError(
                f"{outside} of {len(x)} inputs lie outside the domain of this GSVD; certify it on a wider one"
            )

    def _require_unrounded(self) -> None:
        # A module that was narrowed and widened again is in float64 too.
        kept = self.sigma.dtype == torch.float64 and torch.equal(self.sigma.cpu(), self._factors.sigma.cpu())
        if not kept:
            raise InputError(
                "this GSVD was rounded to another dtype, so it is proved no longer; build it again"
            )

    def _rows(self, values: Any, shape: tuple[int, ...], what: str) -> Tensor:
        rows = as_batch(values, shape, what).detach().to(self.anchor.device)
        if not len(rows):
            raise InputError(f"{what} is empty")
        return rows

    def _proved(self) -> tuple[Graph, Domain, Tensor, Factors]:
        """What the claim is about, on the module's device."""
        self._require_unrounded()
        graph = self.network.graph.to(self.anchor.device)
        return graph, self.domain.fitted(graph.input.shape, graph.device), self.anchor, self._factors


class GSVD(CertifiedGSVD):
    """What `certgsvd.gsvd` returns. Its σ hold for every pair of inputs of the domain."""

    anchored = False

    @property
    def distortion(self) -> tuple[float, float]:
        high = UpperBound.of(math.nextafter(math.nextafter(4 / self.slack, math.inf) - 3, math.inf))
        return _least_distortion(self.slack), float(max(high, ONE).sqrt())

    @standard_settings()
    @torch.no_grad()
    def coordinates(self, x: Any) -> Coordinates:
        """The first p entries of the lift of each input (count, *shape), with proved errors.

        Two inputs are at least 1/√(1 − slack) times as far apart as their coordinates.
        """
        x = self._rows(x, tuple(self.anchor.shape), "the input")
        self._require_domain(x.cpu(), 0.0)
        return coordinates_of(*self._proved(), x)


class AnchoredGSVD(CertifiedGSVD):
    """What `certgsvd.anchored_gsvd` returns. Its σ hold for pairs (x, x₀) alone: σ₁ is no Lipschitz bound."""

    anchored = True

    @property
    def distortion(self) -> tuple[float, None]:
        return _least_distortion(self.slack), None


def _least_distortion(slack: float) -> float:
    return math.nextafter(math.sqrt(slack), 0)
