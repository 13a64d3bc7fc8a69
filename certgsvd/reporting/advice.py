"""When a result is too loose to be of use, and what would help. The terminal and the reports say the same."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from certgsvd.core.rigor.scalar import UpperBound, text_down, text_up
from certgsvd.options import Effort, Method

NEAR_GAP, LOOSE_GAP, USELESS_GAP = 1.1, 10, 1000
# Past this constant, a margin of 10 between two logits certifies a radius below 1e-5.
ASTRONOMICAL = 10**6
TIED = 1.05
LOOSE_RADII = 5
NOTABLE_SHARE = 0.1
# The arithmetics whose products keep 11 significant bits or fewer, where float32's keep 24.
COARSE = {"tf32": "TF32", "float16": "float16", "bfloat16": "bfloat16"}

LOCAL = "a smaller domain (--box, or --center with --within)"
RETRAINING = "training for a smaller constant (certgsvd harden --max)"


@dataclass(frozen=True)
class Advice:
    problem: str
    remedies: Sequence[str]

    @property
    def remedy(self) -> str:
        return f"What would help: {'; '.join(self.remedies)}."


@dataclass(frozen=True)
class Tried:
    """The options of a run, so that they are not advised again. A certificate does not record them."""

    effort: Effort | None = None
    timeout: float | None = None
    method: Method | None = None

    @property
    def more_effort(self) -> list[str]:
        if self.effort is None:
            return ["--effort thorough, if the run used less"]
        return ["--effort thorough"] * (self.effort is not Effort.THOROUGH)

    @property
    def more_splitting(self) -> list[str]:
        """For a search in which a timeout takes the effort's place."""
        return [*self.more_effort, "--timeout SECONDS"] if self.timeout is None else ["a longer --timeout"]


UNRECORDED = Tried()


@dataclass(frozen=True)
class Bracket:
    lower: float
    upper: Decimal
    method: str

    @property
    def gap(self) -> Decimal | None:
        """At least upper/lower. None where the witness shows no slope."""
        if not self.lower:
            return None
        _, digits, exponent = self.upper.as_tuple()
        # The exponent is set aside, since it may lie past what Decimal's default context can divide.
        quotient = (Decimal((0, digits, 0)) / Decimal(self.lower)).next_plus()
        return (UpperBound.of(quotient) * UpperBound.of(f"1e{exponent}")).value

    @property
    def gap_text(self) -> str:
        return "unknown" if self.gap is None else f"{text_up(self.gap, 3 if self.gap > NEAR_GAP else 5)}×"


@dataclass(frozen=True)
class Spectrum:
    """`gap` is the median of the proved slopes over their witnesses', infinite if that is not known."""

    sigma: Sequence[float]
    construction: str
    objective: str | None = None
    gap: float = math.inf


@dataclass(frozen=True)
class RadiusBrackets:
    """The radius and the attack's distance, infinite where it failed, of each sample not misclassified."""

    pairs: Sequence[tuple[float, float]]
    eps: float | None
    arithmetic: str
    has_box: bool = False
    labelled: bool = True

    @property
    def samples(self) -> str:
        return "correctly classified samples" if self.labelled else "samples"


def advise(result: Bracket | Spectrum | RadiusBrackets, tried: Tried = UNRECORDED) -> Advice | None:
    """What a reader must know before relying on the result. None where it is tight enough to use."""
    if isinstance(result, Bracket):
        return _on_bracket(result, tried)
    return _on_spectrum(result, tried) if isinstance(result, Spectrum) else _on_radii(result, tried)


def _on_bracket(bracket: Bracket, tried: Tried) -> Advice | None:
    gap, search = bracket.gap, tried.more_effort
    if bracket.method == "blocks" and tried.method is not Method.ELLIPSOID:
        search = ["--method ellipsoid, where the model's layers allow it", *search]
    remedies = [*search, LOCAL, "certgsvd radius, which bounds the model near each sample", RETRAINING]
    if bracket.lower >= ASTRONOMICAL:
        return Advice(
            f"This bound is of no use for robustness, and no tighter one can be: the model itself has a "
            f"slope of {text_down(bracket.lower, 3)}.",
            ["checking the inputs' units (--mean, --std)", LOCAL, RETRAINING],
        )
    if gap is None:
        problem = "The search found no slope at all, so nothing shows that this bound is tight."
    else:
        problem = f"It is {text_up(gap, 3)} times the steepest slope found, and the truth lies in between."
    if bracket.upper >= ASTRONOMICAL or (gap or 0) >= USELESS_GAP:
        return Advice(f"This bound is true, but of no use for robustness. {problem}", remedies)
    if bracket.upper and (gap is None or gap >= LOOSE_GAP):
        return Advice(f"This bound may be loose. {problem}", remedies)
    return None


def _on_spectrum(spectrum: Spectrum, tried: Tried) -> Advice | None:
    gains = spectrum.construction == "gains"
    remedies = ["--construction ellipsoid"] * gains + [*tried.more_effort, LOCAL, RETRAINING]
    if spectrum.sigma[0] >= ASTRONOMICAL:
        return Advice(f"With σ₁ = {text_up(spectrum.sigma[0], 3)}, Σ is of no use for robustness.", remedies)
    if gains and len(spectrum.sigma) > 1:
        return Advice("The gains construction bounds each output alone, so Σ may be loose.", remedies[:1])
    if LOOSE_GAP <= spectrum.gap < math.inf:
        return Advice(
            "The slopes seen are far smaller, so Σ may describe the bound, not the model.", remedies
        )
    if (
        spectrum.objective == "largest"
        and len(spectrum.sigma) > 1
        and 0 < spectrum.sigma[0] < TIED * spectrum.sigma[1]
    ):
        problem = (
            "σ₁ and σ₂ nearly tie. Making σ₁ least flattens the spectrum, so that may not be the model's."
        )
        return Advice(problem, ["--objective volume"])
    return None


def _on_radii(brackets: RadiusBrackets, tried: Tried) -> Advice | None:
    total, eps = len(brackets.pairs), brackets.eps
    if not total:
        return Advice(
            "No sample is classified correctly, so nothing is certified.",
            ["checking the labels, and the inputs' units (--scale, --mean, --std)"],
        )
    box = [] if brackets.has_box else ["--box, if the inputs have a range"]
    remedies = [*tried.more_effort, *box, "training for larger radii (certgsvd harden --eps)"]
    if coarse := COARSE.get(brackets.arithmetic):
        remedies[:0] = [
            f"--arithmetic real, to see whether {coarse}'s rounding is the cause",
            "running the model in full float32, and certifying that",
        ]
    # Once a sample is decided at eps, the search stops widening its radius, which then says nothing here.
    still_open = [
        (proved, broken) for proved, broken in brackets.pairs if eps is None or proved < eps < broken
    ]
    zeros = sum(not proved for proved, _ in still_open)
    if zeros >= NOTABLE_SHARE * total:
        problem = f"{zeros} of {total} {brackets.samples} have radius 0: nothing is proved about them."
        if coarse:
            problem += f" {coarse} rounds so coarsely that it can use up a sample's whole margin."
        elif brackets.arithmetic == "float32":
            remedies.insert(0, "--arithmetic real, to see whether float32's rounding is the cause")
        return Advice(problem, remedies)
    if len(still_open) < NOTABLE_SHARE * total:
        return None
    ratios = [broken / proved for proved, broken in still_open if proved and math.isfinite(broken / proved)]
    if ratios and (ratio := statistics.median_low(ratios)) >= LOOSE_RADII:
        return Advice(
            f"These radii are far below the attack's, typically by a factor of {text_down(ratio, 2)}. "
            "The model may be much more robust than is proved.",
            remedies,
        )
    if eps is not None:
        return Advice(
            f"At eps {eps}, {len(still_open)} of {total} {brackets.samples} are neither certified "
            "nor falsified, so the model may be more robust than is proved.",
            remedies,
        )
    return None
