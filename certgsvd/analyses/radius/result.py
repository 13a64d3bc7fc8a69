"""What `certgsvd.radius` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from certgsvd.analyses.radius.samples import each_eps
from certgsvd.calls import public
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import DecisionRule, RadiusClaim, SampleClaim
from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic, Task
from certgsvd.core.radii.classifier import Classifier
from certgsvd.core.radii.counterexamples import replay_batches
from certgsvd.core.verifier import uses_constants
from certgsvd.display import Displayed
from certgsvd.files import write_arrays
from certgsvd.frontends.spool import release_pages
from certgsvd.options import Engine, Verdict
from certgsvd.runs.findings import Findings
from certgsvd.search.radii.proofs import as_stored, batched
from certgsvd.storage.certificates import Certifiable
from certgsvd.storage.contents import narrowest, new_certificate

# One radius, or one for each sample.
Eps = float | Sequence[float] | Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Radii(Displayed, Certifiable, Findings):
    """Sample i keeps its label within radius[i], on the domain, and loses it at attack_radius[i].

    A radius of 0 claims nothing. `evidence` proves the global constants that the proofs may use.
    Unless `labelled`, each label is the prediction. With several labels, each is a row of 0 and 1.
    In a regression it is the row of the sample's outputs.
    Unless `attacked`, no counterexample was looked for. `classes` are the classes' names, if known.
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
    eps: float | Tensor | None = None
    eps_only: bool = False
    notes: tuple[str, ...] = ()
    attacked: bool = True
    classes: tuple[str, ...] | None = None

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

    @cached_property
    def reached(self) -> list[int | None]:
        """For each sample, the class of its counterexample. None without one, or without single classes."""
        reached: list[int | None] = [None] * len(self.radius)
        if self.rule.task == Task.CLASSIFY:
            classifier = Classifier.of(self.network.graph, self.rule, self.arithmetic)
            for rows in replay_batches(classifier, self.attack_radius.isfinite() & self.correct):
                found = classifier.predict(self.counterexamples[rows].to(classifier.graph.device))
                for row, own in zip(rows.tolist(), found.tolist(), strict=True):
                    reached[row] = own if own != self.label[row] else None
                release_pages()
        return reached

    @public
    def status(self, eps: Eps) -> list[str]:
        """For each sample: misclassified, certified, falsified or unknown. auto_LiRPA gives unchecked."""
        cases = zip(
            (~self.correct).tolist(),
            self.radius.tolist(),
            self.attack_radius.tolist(),
            each_eps(eps, len(self.radius)).tolist(),
            strict=True,
        )
        return [
            "misclassified"
            if wrong
            else ("certified" if self.certified else "unchecked")
            if proved >= own and proved > 0
            else "falsified"
            if broken <= own and broken < math.inf
            else "unknown"
            for wrong, proved, broken, own in cases
        ]

    @public
    def certified_accuracy(self, eps: Eps) -> float:
        return self.status(eps).count("certified") / len(self.radius)

    @public
    def attacked_accuracy(self, eps: Eps) -> float:
        """The share that no attack broke within `eps`: nothing sound can certify more."""
        return sum(status not in ("misclassified", "falsified") for status in self.status(eps)) / len(
            self.radius
        )

    @public
    def verdict(self, eps: Eps, share: float) -> Verdict:
        """Whether at least that share of the samples is robust within `eps`."""
        share = float(share)  # The accuracies are rounded, so a Fraction must be rounded as they are.
        if not 0 < share <= 1:
            raise InputError(f"a share must lie above 0 and at most at 1, not {share}")
        if self.certified and self.certified_accuracy(eps) >= share:
            return "proved"
        return "refuted" if self.attacked_accuracy(eps) < share else "not proved"

    @public
    def save_counterexamples(self, path: str | Path) -> None:
        """Write an .npz of the attacks `x`, with their samples' `index`, label `y` and `distance`."""
        found = (self.attack_radius.isfinite() & self.correct).nonzero()[:, 0]
        points = narrowest(self.counterexamples[found])
        write_arrays(path, x=points, y=self.label[found], index=found, distance=self.attack_radius[found])

    def certificate(self) -> Certificate:
        if not self.certified:
            raise InputError("auto_LiRPA's radii are not proved, so they make no certificate; drop --engine")
        columns = (part.tolist() for part in (self.label, self.predicted, self.radius, self.attack_radius))
        each: list[Any] = self.eps.tolist() if isinstance(self.eps, Tensor) else [None] * len(self.radius)
        samples = [
            SampleClaim(
                label=label,
                predicted=predicted,
                radius=radius,
                attack_radius=attack if math.isfinite(attack) else None,
                route=route,
                reached=reached,
                eps=eps,
            )
            for label, predicted, radius, attack, route, reached, eps in zip(
                *columns, self.method, self.reached, each, strict=True
            )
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
            eps=None if isinstance(self.eps, Tensor) else self.eps,
            classes=None if self.classes is None else list(self.classes),
        )
        evidence = self.evidence if self.evidence and uses_constants(claim) else Evidence()
        inputs = {"samples": narrowest(self.x)}
        if attacked := [row for row, sample in enumerate(samples) if sample.attacked]:
            inputs["counterexamples"] = narrowest(self.counterexamples[attacked])
        return new_certificate(self.network, self.domain, claim, inputs | proofs, evidence, self.notes)


def mean_down(radii: Sequence[float]) -> float:
    exact = sum(map(Fraction, radii), Fraction()) / len(radii)
    return float(exact) if float(exact) <= exact else math.nextafter(float(exact), 0)
