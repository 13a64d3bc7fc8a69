"""Certificates as a report reads them: intact, and grouped by model."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from certgsvd.analyses.radius.result import mean_down
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import (
    JacobianClaim,
    LipschitzClaim,
    PropertyClaim,
    RangeClaim,
    RefutationClaim,
    SampleClaim,
    SpectrumClaim,
)
from certgsvd.core.claims.properties import Statement
from certgsvd.core.errors import InputError, InvalidCertificate
from certgsvd.core.rigor.scalar import text_down
from certgsvd.reporting.advice import Bracket, RadiusBrackets
from certgsvd.reporting.blocks import Breakdown, is_wired, of_figures, of_table
from certgsvd.reporting.claims import claim_text
from certgsvd.reporting.derivatives import DerivativeTable
from certgsvd.reporting.ranges import RangeTable
from certgsvd.reporting.scope import Scope
from certgsvd.reporting.spectra import SpectrumTable
from certgsvd.reporting.text import NAME_SHOWN, clipped, percent
from certgsvd.storage.certificates import Certifiable, read_certificate
from certgsvd.storage.format1 import Unconverted

DIGEST_SHOWN = 12


Source = str | os.PathLike[str] | Certificate | Certifiable


@dataclass(frozen=True, eq=False)
class Stored:
    """One intact certificate. `path` is None for a result that was handed over in memory."""

    certificate: Certificate
    path: str | None
    statement: str

    @property
    def claim(self) -> Any:
        return self.certificate.document.claim

    @property
    def bracket(self) -> Bracket:
        method = "ellipsoid" if self.certificate.document.sections else "blocks"
        return Bracket(self.claim.lower, Decimal(self.claim.upper), method)

    @cached_property
    def blocks(self) -> Breakdown:
        if isinstance(self.certificate, Unconverted) and self.certificate.table:
            return of_table(self.certificate.table)
        return of_figures(self.claim.figures) if self.claim.figures else Breakdown()

    @cached_property
    def eps(self) -> float | None:
        """The radius asked about. In format 1 it was no part of the claim, so a proof must be at it."""
        eps, tensors = getattr(self.claim, "eps", None), self.certificate.group("proofs/")
        if eps is None or not isinstance(self.certificate, Unconverted):
            return eps
        tried = any((radii == eps).any() for key, radii in tensors.items() if key.endswith("/radius"))
        return eps if tried else None

    @cached_property
    def spectrum(self) -> SpectrumTable:
        return SpectrumTable.stored(self.certificate)

    @cached_property
    def ranges(self) -> RangeTable:
        return RangeTable.stored(self.certificate, self.claim)

    @cached_property
    def derivatives(self) -> DerivativeTable:
        return DerivativeTable.stored(self.certificate)

    @cached_property
    def scope(self) -> Scope:
        return Scope.stored(self.certificate, self.claim)

    @cached_property
    def correct(self) -> dict[int, SampleClaim]:
        """The samples that are not misclassified, by their index."""
        return {index: s for index, s in enumerate(self.claim.samples) if s.label == s.predicted}

    @cached_property
    def brackets(self) -> RadiusBrackets:
        pairs = [
            (s.radius, math.inf if s.attack_radius is None else s.attack_radius)
            for s in self.correct.values()
        ]
        has_box = self.certificate.domain.low is not None
        return RadiusBrackets(pairs, self.eps, self.claim.arithmetic, has_box, bool(self.scope.labelled))

    @property
    def mean_radius(self) -> str:
        return text_down(mean_down([sample.radius for sample in self.claim.samples]), 4)

    def certified_at(self, eps: float) -> int:
        return sum(proved >= eps for proved, _ in self.brackets.pairs)

    def share(self, count: int) -> str:
        return percent(count, len(self.claim.samples))


@dataclass(frozen=True)
class Checkpoint:
    """The certificates about one model. No two checkpoints of a report have the same label."""

    label: str
    certificates: Sequence[Stored]


def read(source: Source) -> Stored:
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if path is None and not isinstance(source, Certificate | Certifiable):
        raise InputError(f"a report takes certificates' paths or results, not a {type(source).__name__}")
    try:
        found = source.certificate() if isinstance(source, Certifiable) else source
        certificate = found if isinstance(found, Certificate) else read_certificate(os.fspath(found))
        said = _checked_statement(certificate)
    except InvalidCertificate as invalid:
        raise InputError(f"cannot report on {path or 'a certificate'}: {invalid}") from invalid
    return Stored(certificate, path, said)


def _checked_statement(certificate: Certificate) -> str:
    """The claim in words, once the seal and every tensor that a report shows are found whole."""
    claim, subject = certificate.document.claim, certificate.document.model
    if not certificate.is_intact:
        raise InvalidCertificate("it was changed after it was written; write it again")
    if not subject.outputs or not all(subject.input_shape):
        raise InvalidCertificate("its model has no input or no output")
    if isinstance(claim, LipschitzClaim):
        certificate.tensor("witness", 2, *subject.input_shape)
        consistent = Decimal(claim.lower) <= Decimal(claim.upper) and (
            not claim.figures or is_wired(claim.figures)
        )
    elif isinstance(claim, SpectrumClaim):
        certificate.tensor("anchor", *subject.input_shape)
        found = SpectrumTable.stored(certificate)
        within = (found.seen >= 0) & (found.seen <= found.slopes[: len(found.seen)])
        consistent = bool(found.sigma[-1] >= 0 and (found.sigma.diff() <= 0).all() and within.all())
    elif isinstance(claim, PropertyClaim | RefutationClaim):
        Statement.stored(certificate, claim)
        if isinstance(claim, RefutationClaim):
            certificate.tensor("counterexample", *subject.input_shape)
        consistent = isinstance(claim, PropertyClaim) or claim.clause < claim.clauses
    elif isinstance(claim, RangeClaim):
        lists = claim.low, claim.attained_low, claim.attained_high, claim.high
        consistent = all(len(own) == subject.outputs for own in lists) and all(
            low <= high and least <= most
            for low, least, most, high in RangeTable.stored(certificate, claim).ends
        )
    elif isinstance(claim, JacobianClaim):
        table = DerivativeTable.stored(certificate)
        consistent = bool((table.attained <= table.bounds).all() and (table.bounds.sum(0) >= 0).all())
    else:
        certificate.tensor("samples", len(claim.samples), *subject.input_shape)
        certificate.counterexamples(claim.samples)
        consistent = all(s.attack_radius is None or s.radius <= s.attack_radius for s in claim.samples)
    if not consistent:
        raise InvalidCertificate("its claim contradicts itself")
    return claim_text(certificate)


def by_model(certificates: Sequence[Stored]) -> list[Checkpoint]:
    """In the order given, with a certificate that is given twice kept once."""
    groups: dict[str, dict[str, Stored]] = defaultdict(dict)
    for stored in certificates:
        document = stored.certificate.document
        groups[document.model.digest].setdefault(document.seal, stored)
    owned = [list(group.values()) for group in groups.values()]
    names = [clipped(own[0].certificate.document.model.name, NAME_SHOWN) for own in owned]
    uses = Counter(names)
    return [
        Checkpoint(name if uses[name] == 1 else f"{name} ({short_digest(own[0])})", own)
        for name, own in zip(names, owned, strict=True)
    ]


def short_digest(stored: Stored) -> str:
    return stored.certificate.document.model.digest.removeprefix("sha256:")[:DIGEST_SHOWN]
