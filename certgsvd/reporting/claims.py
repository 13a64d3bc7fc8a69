"""A certificate's claim in plain words."""

import math
from decimal import Decimal

from certgsvd.certificate.file import Certificate
from certgsvd.certificate.schema import GSVDClaim, LipschitzClaim
from certgsvd.rigor.scalar import text_down, text_up
from certgsvd.robustness.result import mean_down

NORM_NAMES = {"2": "L2", "inf": "L∞"}
ARITHMETIC_NAMES = {"float32": "exact and float32 arithmetic", "real": "exact arithmetic only"}


def norm_key(norm: float) -> str:
    """The norm as certificates and JSON give it."""
    return "2" if norm == 2 else "inf"


def attack_text(distance: float | None, digits: int = 6) -> str:
    return text_up(distance, digits) if distance is not None and math.isfinite(distance) else "none found"


def statement(certificate: Certificate) -> str:
    claim, subject, where = (
        certificate.document.claim,
        certificate.document.model,
        certificate.domain.description,
    )
    if isinstance(claim, LipschitzClaim):
        lower, upper = text_down(claim.lower), text_up(Decimal(claim.upper))
        said = f"On {where}, the L2 Lipschitz constant lies between {lower} and {upper}."
    elif isinstance(claim, GSVDClaim):
        largest = text_up(float(certificate.tensor("sigma", subject.outputs)[0]))
        said = f"On {where}, f(x) = f(x₀) + UΣv(x) with ‖v(x)‖ = ‖x − x₀‖ and σ₁ = {largest}."
    else:
        radii = [sample.radius for sample in claim.samples]
        said = (
            f"On {where}, in {ARITHMETIC_NAMES[claim.arithmetic]}, {sum(map(bool, radii))} of {len(radii)} "
            f"samples keep their label within their {NORM_NAMES[claim.norm]} radius. "
            f"The mean over all is {text_down(mean_down(radii))}."
        )
    if subject.mean or subject.std:
        said += f" Inputs are normalised first, with mean {subject.mean or 0} and std {subject.std or 1}."
    return " ".join([said, *(f"Assumed: {sentence}" for sentence in subject.assumptions)])
