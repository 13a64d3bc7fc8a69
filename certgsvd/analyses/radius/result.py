"""What `certgsvd.radius` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import torch
from torch import Tensor

from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import DecisionRule, RadiusClaim, SampleClaim
from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic
from certgsvd.core.verifier import uses_constants
from certgsvd.files import write_arrays
from certgsvd.options import Engine, Verdict
from certgsvd.runs.findings import Findings
from certgsvd.search.radii.proofs import as_stored, batched
from certgsvd.storage.certificates import write_certificate
from certgsvd.storage.contents import new_certificate


@dataclass(frozen=True, eq=False)
class Radii(Findings):
    """Sample i keeps its label within radius[i], on the domain, and loses it at attack_radius[i].

    A radius of 0 claims nothing. `evidence` proves the global constants that the proofs may use.
    Unless `labelled`, each label is the prediction. With several labels, each is a row of 0 and 1.
    In a regression it is the row of the sample's outputs.
    Unless `attacked`, no counterexample was looked for.
    """

    network: Network
    x: Tensor
    norm: float
    domain: Domain
    arithmetic: Arithmetic
    engine: Engine
    evidence: Evidence | None
    rule: DecisionRule
    labelled: bool
    eps: float | None = None
    eps_only: bool = False
    notes: tuple[str, ...] = ()
    attacked: bool = True

    @property
    def certified(self) -> bool:
        """Whether the radii are proved, rounding included."""
        return self.engine is Engine.NATIVE

    @property
    def mean_radius(self) -> float:
        return mean_down(self.radius.tolist())

    @property
    def accuracy(self) -> float:
        return float(self.correct.double().mean())

    def status(self, eps: float) -> list[str]:
        """For each sample: misclassified, certified, falsified or unknown. auto_LiRPA gives unchecked."""
        eps = float(eps)  # NumPy and torch would round the radii to a narrower eps's type.
        cases = zip(
            (~self.correct).tolist(),
            self.radius.tolist(),
            self.attack_radius.tolist(),
            strict=True,
        )
        return [
            "misclassified"
            if wrong
            else ("certified" if self.certified else "unchecked")
            if proved >= eps and proved > 0
            else "falsified"
            if broken <= eps and broken < math.inf
            else "unknown"
            for wrong, proved, broken in cases
        ]

    def certified_accuracy(self, eps: float) -> float:
        return self.status(eps).count("certified") / len(self.radius)

    def attacked_accuracy(self, eps: float) -> float:
        """The share that no attack broke within `eps`: nothing sound can certify more."""
        return sum(status not in ("misclassified", "falsified") for status in self.status(eps)) / len(
            self.radius
        )

    def verdict(self, eps: float, share: float) -> Verdict:
        """Whether at least that share of the samples is robust within `eps`."""
        share = float(share)
        if not 0 < share <= 1:
            raise InputError(f"a share must lie above 0 and at most at 1, not {share}")
        if self.certified and self.certified_accuracy(eps) >= share:
            return "proved"
        return "refuted" if self.attacked_accuracy(eps) < share else "not proved"

    def save_counterexamples(self, path: str | Path) -> None:
        """Write an .npz of the attacks `x`, with their samples' `index`, label `y` and `distance`."""
        found = (self.attack_radius.isfinite() & self.correct).nonzero()[:, 0]
        points = narrowest(self.counterexamples[found])
        write_arrays(path, x=points, y=self.label[found], index=found, distance=self.attack_radius[found])

    def certificate(self) -> Certificate:
        if not self.certified:
            raise InputError("auto_LiRPA's radii are not proved, so they make no certificate; drop --engine")
        columns = (part.tolist() for part in (self.label, self.predicted, self.radius, self.attack_radius))
        samples = [
            SampleClaim(
                label=label,
                predicted=predicted,
                radius=radius,
                attack_radius=attack if math.isfinite(attack) else None,
                route=route,
            )
            for label, predicted, radius, attack, route in zip(*columns, self.method, strict=True)
        ]
        records, proofs = as_stored(batched(self.proofs))
        claim = RadiusClaim(
            norm="2" if self.norm == 2 else "inf",
            arithmetic=self.arithmetic.value,
            samples=samples,
            proofs=records,
            rule=self.rule,
            labelled=self.labelled,
            eps_only=self.eps_only,
            eps=self.eps,
        )
        evidence = self.evidence if self.evidence and uses_constants(claim) else Evidence()
        inputs = {"samples": narrowest(self.x)}
        if attacked := [row for row, sample in enumerate(samples) if sample.attacked]:
            inputs["counterexamples"] = narrowest(self.counterexamples[attacked])
        return new_certificate(self.network, self.domain, claim, inputs | proofs, evidence, self.notes)

    def save(self, path: str | Path) -> None:
        """Write a certificate that `certgsvd.verify` proves again."""
        write_certificate(path, self.certificate())


def mean_down(radii: Sequence[float]) -> float:
    exact = sum(map(Fraction, radii), Fraction()) / len(radii)
    return float(exact) if float(exact) <= exact else math.nextafter(float(exact), 0)


def narrowest(values: Tensor) -> Tensor:
    exact = all(torch.equal(part.float().double(), part) for part in values.split(256))
    return values.float() if exact else values
