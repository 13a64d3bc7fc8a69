"""What radii are about: the domain, the arithmetic, the decision rule, and whether labels were used."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from certgsvd.analyses.radius.result import Radii
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import DecisionRule, RadiusClaim
from certgsvd.core.graph.domain import Domain
from certgsvd.domains import diameter, in_words
from certgsvd.reporting.advice import COARSE, RadiusBrackets

ARITHMETIC_NAMES = {
    "real": "exact arithmetic only",
    "float32": "exact and float32 arithmetic",
    "tf32": "exact and TF32 arithmetic",
    "float16": "exact and float16 arithmetic",
    "bfloat16": "exact and bfloat16 arithmetic",
}
LABELS = {
    True: "Labels were given.",
    False: "No labels were used: the radii are about the model's own predictions, right or wrong.",
    None: "The certificate does not say whether labels were given.",
}


@dataclass(frozen=True, eq=False)
class Scope:
    """`rule` and `labelled` are None where a certificate does not record them."""

    domain: Domain
    norm: float
    arithmetic: str
    rule: DecisionRule | None
    labelled: bool | None

    @staticmethod
    def of(radii: Radii) -> "Scope":
        return Scope(radii.domain, radii.norm, radii.arithmetic, radii.rule, radii.labelled)

    @staticmethod
    def stored(certificate: Certificate, claim: RadiusClaim) -> "Scope":
        # Only a label can differ from the prediction.
        labelled = any(sample.label != sample.predicted for sample in claim.samples) or claim.labelled
        return Scope(certificate.domain, float(claim.norm), claim.arithmetic, claim.rule, labelled)

    @property
    def kept(self) -> str:
        """What a sample keeps within its radius."""
        return "label" if self.labelled else "prediction"

    @property
    def predicted_in(self) -> str:
        """To follow an accuracy. Predictions are the exact function's, which coarse rounding may change."""
        return " in exact arithmetic" * (self.arithmetic in COARSE)

    def __str__(self) -> str:
        rule = self.rule or "the class is the largest output, or the sign of a single logit"
        return (
            f"The radii are for {in_words(self.domain)}, in {ARITHMETIC_NAMES[self.arithmetic]}; {rule}. "
            f"{LABELS[self.labelled]}"
        )

    def sentences(self, radii: Iterable[float]) -> list[str]:
        """The scope, and a word on those of the radii that only exceed the domain."""
        across = diameter(self.domain, self.norm)
        if not (count := sum(radius > across for radius in radii)):
            return [str(self)]
        return [
            str(self),
            f"The domain is only {across:.6g} across. A larger radius, as for {count} of the samples, "
            f"means that the {self.kept} holds on the whole domain, and says nothing of inputs outside it.",
        ]


def brackets_of(radii: Radii) -> RadiusBrackets:
    pairs = list(
        zip(radii.radius[radii.correct].tolist(), radii.attack_radius[radii.correct].tolist(), strict=True)
    )
    eps = radii.eps if isinstance(radii.eps, float) else None
    return RadiusBrackets(pairs, eps, radii.arithmetic, radii.domain.low is not None, radii.labelled)


def units(mean: Sequence[float] | None, std: Sequence[float] | None) -> list[str]:
    """A sentence on the model's normalisation, if it has one."""
    if not (mean or std):
        return []
    mean_text, std_text = list(mean) if mean else 0, list(std) if std else 1
    return [f"Inputs are normalised first, with mean {mean_text} and std {std_text}."]


def normalisation(mean: Sequence[float] | None, std: Sequence[float] | None) -> list[list[float]]:
    """The mean and std in one spelling, for comparing: a value that all channels share is given once."""
    parts = list(mean or [0.0]), list(std or [1.0])
    return [part[:1] if len(set(part)) == 1 else part for part in parts]
