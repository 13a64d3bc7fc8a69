"""A certificate's claim in plain words."""

import math
from collections.abc import Sequence
from decimal import Decimal

from certgsvd.analyses.radius.result import mean_down
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import (
    JacobianClaim,
    LipschitzClaim,
    PropertyClaim,
    RangeClaim,
    RefutationClaim,
    SpectrumClaim,
)
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.domains import in_words
from certgsvd.reporting.derivatives import DerivativeTable
from certgsvd.reporting.properties import stored_verdict
from certgsvd.reporting.ranges import RangeTable
from certgsvd.reporting.scope import Scope, units
from certgsvd.reporting.spectra import SpectrumTable
from certgsvd.reporting.text import assumed, clipped

NORM_NAMES = {"1": "L1", "2": "L2", "inf": "L∞"}
LABEL_SHOWN = 40


def lipschitz_title(norm: str) -> str:
    return "Lipschitz constant" if norm == "2" else f"{NORM_NAMES[norm]} Lipschitz constant"


def attack_text(distance: float | None, digits: int = 6) -> str:
    return text_up(distance, digits) if distance is not None and math.isfinite(distance) else "none found"


def label_text(label: int | Sequence[int] | Sequence[float], names: Sequence[str] | None = None) -> str:
    """A class, a regression's outputs, or of a multilabel row the set of the labels that are 1."""

    def named(number: int) -> str:
        return names[number] if names and number < len(names) else str(number)

    if isinstance(label, int):
        return clipped(named(label), LABEL_SHOWN)
    if any(isinstance(value, float) for value in label):
        return clipped(", ".join(f"{value:.4g}" for value in label), LABEL_SHOWN)
    return clipped(f"{{{', '.join(named(place) for place, on in enumerate(label) if on)}}}", LABEL_SHOWN)


def reached_text(reached: int | None, names: Sequence[str] | None) -> str:
    return "" if reached is None else label_text(reached, names)


def statement(certificate: Certificate) -> str:
    """The claim, with the assumptions that it rests on."""
    return " ".join([claim_text(certificate), *assumed(certificate.document.model.assumptions)])


def claim_text(certificate: Certificate) -> str:
    claim, subject, where = (
        certificate.document.claim,
        certificate.document.model,
        in_words(certificate.domain),
    )
    if isinstance(claim, LipschitzClaim):
        lower, upper = text_down(claim.lower), text_up(Decimal(claim.upper))
        said = (
            f"On {where}, the {NORM_NAMES[claim.norm]} Lipschitz constant lies between {lower} and {upper}."
        )
    elif isinstance(claim, SpectrumClaim):
        said = str(SpectrumTable.stored(certificate))
    elif isinstance(claim, PropertyClaim | RefutationClaim):
        said = stored_verdict(claim)
    elif isinstance(claim, RangeClaim):
        said = str(RangeTable.stored(certificate, claim))
    elif isinstance(claim, JacobianClaim):
        said = str(DerivativeTable.stored(certificate))
    else:
        radii, scope = [sample.radius for sample in claim.samples], Scope.stored(certificate, claim)
        said = (
            f"{sum(map(bool, radii))} of {len(radii)} samples keep their {scope.kept} within their "
            f"{NORM_NAMES[claim.norm]} radius. The mean over all is {text_down(mean_down(radii))}. "
            f"{' '.join(scope.sentences(radii))}"
        )
    return " ".join([said, *units(subject.mean, subject.std)])
