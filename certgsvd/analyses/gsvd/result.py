"""The GSVD of a network whose σ is proved large enough for every input of the domain."""

import math
from pathlib import Path

import torch
from torch import Tensor

from certgsvd.analyses.gsvd.lift import Decomposition
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import GSVDClaim
from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.gsvd import Factors
from certgsvd.core.rigor.scalar import ONE, UpperBound
from certgsvd.storage.certificates import write_certificate
from certgsvd.storage.contents import new_certificate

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


class GSVD(Decomposition):
    """What `certgsvd.gsvd` returns."""

    certified = True

    def __init__(
        self,
        network: Network,
        domain: Domain,
        anchor: Tensor,
        factors: Factors,
        construction: str,
        evidence: Evidence,
        notes: tuple[str, ...] = (),
    ) -> None:
        U, sigma = factors.U.cpu(), factors.sigma.cpu()
        super().__init__(_Evaluator(network.graph), anchor.cpu(), U, sigma, factors.slack)
        self.network, self.domain, self.construction = network, domain, construction
        self.orthogonality_error, self.evidence, self.notes = factors.skew, evidence, notes

    @property
    def distortion(self) -> tuple[float, float]:
        low = math.nextafter(math.sqrt(self.slack), 0)
        high = UpperBound.of(math.nextafter(math.nextafter(4 / self.slack, math.inf) - 3, math.inf))
        return low, float(max(high, ONE).sqrt())

    def certificate(self) -> Certificate:
        if self.sigma.dtype != torch.float64:
            raise InputError(
                "this GSVD was rounded to another dtype, so it is proved no longer; build it again"
            )
        claim = GSVDClaim.model_validate({"construction": self.construction, "slack": self.slack})
        tensors = {"U": self.U, "sigma": self.sigma, "anchor": self.anchor}
        return new_certificate(self.network, self.domain, claim, tensors, self.evidence, self.notes)

    def save(self, path: str | Path) -> None:
        """Write a certificate, which `certgsvd.load_gsvd` turns into this GSVD again."""
        write_certificate(path, self.certificate())

    def _admitted(self, share: Tensor, x: Tensor) -> Tensor:
        self._require_domain(x.detach().cpu())
        # Only rounding can pass the proved limit: very near the anchor, or along a tiny σ. What is cut
        # off is taken from the smallest σ first, where it changes the output least.
        squares = share.detach().clamp(-1, 1).square()
        room = (1 - self.slack - (squares.cumsum(1) - squares)).clamp(min=0).sqrt()
        return torch.where(share.abs() <= room, share, share.detach().clamp(-room, room))

    def _require_domain(self, x: Tensor) -> None:
        box, within = self.domain, self.domain.within
        wider = Domain(box.low, box.high, box.center, within and within * (1 + SURFACE_TOLERANCE))
        outside = int((~wider.contains(x)).sum())
        if outside:
            raise InputError(
                f"{outside} of {len(x)} inputs lie outside the domain of this GSVD; certify it on a wider one"
            )
