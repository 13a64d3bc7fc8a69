"""Decides requirements on radii, with the cheapest effort first, and on no more samples than it takes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

from certgsvd.analyses.lipschitz.analysis import STOPPED_EARLY
from certgsvd.analyses.radius.analysis import radius
from certgsvd.core.errors import InputError
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.domains import diameter
from certgsvd.frontends.data import Samples
from certgsvd.gate import baselines, requirements, vacuity
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.decision import TIGHT, Decision, as_written
from certgsvd.gate.question import Question
from certgsvd.options import Verdict
from certgsvd.reporting import failures
from certgsvd.reporting.scope import Scope
from certgsvd.runs.findings import Findings
from certgsvd.search.radii.search import ROUNDS
from certgsvd.search.trees.engine import WORK

# Undecided samples are split this many times further, while that takes at most so many properties' work.
MORE_SPLITTING, SPLITTING_SHARE = 8, 10


@dataclass
class Tally:
    """Brackets the mean radius or, with `eps`, the robust share, of samples that arrive in chunks.

    In the mean, a radius counts up to the domain's diameter `across`, past which it says nothing more.
    """

    size: int
    eps: float | None
    least: Fraction
    across: float = math.inf
    labelled: bool = True
    seen: int = 0
    proved: Fraction = Fraction(0)
    possible: Fraction | float = Fraction(0)

    def add(self, found: Findings) -> bool:
        """Whether that decides it."""
        self.seen += len(found.radius)
        self.proved += _total(found.radius.tolist(), self.eps, self.across)
        attacks = found.attack_radius.tolist()
        if self.eps:
            self.possible += sum(attack > self.eps for attack in attacks)
        elif min(max(attacks), self.across) == math.inf:
            self.possible = math.inf
        else:
            self.possible += _total(attacks, None, self.across)
        return self.verdict != "not proved"

    @property
    def lower(self) -> Fraction:
        return self.proved / self.size

    @property
    def upper(self) -> Fraction | float:
        unseen = self.size - self.seen
        return (self.possible + (math.inf if unseen and not self.eps else unseen)) / self.size

    @property
    def verdict(self) -> Verdict:
        return (
            "proved" if self.lower >= self.least else "refuted" if self.upper < self.least else "not proved"
        )

    def __str__(self) -> str:
        if self.eps:
            said = (
                f"{self.proved} of {self.size} samples are certified and {self.seen - self.possible} are "
                f"{'misclassified or ' * self.labelled}falsified; "
                f"it takes {math.ceil(self.least * self.size)} certified."
            )
        else:
            most = f" and at most {text_up(self.upper)}" if self.upper < math.inf else ""
            rounded = text_down if self.verdict == "proved" else text_up
            said = (
                f"The mean radius is at least {text_down(self.lower)}{most}; "
                f"the limit is {rounded(self.least)}."
            )
        return said + f" The first {self.seen} of {self.size} samples decided it." * (self.seen < self.size)


def min_certified(wanted: requirements.MinCertified, candidate: Candidate) -> Decision:
    return _radii_at_least(
        _share(wanted.min_certified), wanted.eps, Question.of(wanted, candidate), candidate
    )


def min_radius(wanted: requirements.MinRadius, candidate: Candidate) -> Decision:
    return _radii_at_least(Fraction(1), wanted.min_radius, Question.of(wanted, candidate), candidate)


def min_mean_radius(wanted: requirements.MinMeanRadius, candidate: Candidate) -> Decision:
    least = Fraction(as_written(wanted.min_mean_radius))
    return _radii_at_least(least, None, Question.of(wanted, candidate), candidate)


def radius_baseline(wanted: requirements.RadiusBaseline, candidate: Candidate) -> Decision:
    question = Question.of(wanted, candidate)
    stored = baselines.stored_radii(wanted, candidate, question)
    across = diameter(candidate.fitted_domain, float(wanted.norm))
    least = _total(stored, wanted.eps, across) / len(stored) * (1 - Fraction(as_written(wanted.tolerance)))
    if not least:
        raise InputError(
            f"the baseline {wanted.radius_baseline} certifies no sample here, so every model would pass; "
            "use a smaller eps or another baseline"
        )
    return _radii_at_least(least, wanted.eps, question, candidate)


def _radii_at_least(least: Fraction, eps: float | None, question: Question, candidate: Candidate) -> Decision:
    x, domain, norm = question.x, candidate.fitted_domain, float(question.norm)
    vacuity.require_room(eps or float(least), domain, norm)
    tries = [(effort, 1.0) for effort in candidate.efforts]
    for effort, splitting in tries:
        tally = Tally(len(x), eps, least, diameter(domain, norm), question.labels is not None)
        radii = radius(
            candidate.network,
            Samples(x, question.labels, question.classes),
            eps=eps,
            eps_only=bool(eps),
            effort=effort,
            splitting=splitting,
            enough=tally.add,
            raw_pixels=candidate.raw_pixels,
            **question.options,
            **candidate.options,
        )
        if tally.verdict != "not proved":
            break
        if eps and effort == candidate.effort and effort in ROUNDS:
            undecided, more = tally.possible - tally.proved, MORE_SPLITTING * splitting
            if undecided * more * ROUNDS[effort].splitting_work <= SPLITTING_SHARE * WORK[effort]:
                tries.append((effort, more))
    if tally.seen < len(x):
        note = f"These are the first {tally.seen} of {len(x)} samples, which decided a requirement."
        radii = replace(radii, notes=(*radii.notes, note))
    lower, upper = float(tally.lower), float(tally.upper)
    if effort != candidate.effort and upper > TIGHT * lower:
        radii = replace(radii, notes=(*radii.notes, STOPPED_EARLY))
    scope = str(Scope.of(radii))
    if not eps and tally.across < math.inf:
        scope += f" A radius counts up to the domain's diameter, {tally.across:.6g}."
    most_wrong = math.floor(len(x) * (1 - least)) if eps else len(x) - 1
    advice = partial(failures.on_radii, radii, eps or float(least), most_wrong, tally.verdict, effort)
    return Decision(tally.verdict, str(tally), scope, lower, upper, float(least), effort, radii, advice)


def _total(radii: Iterable[float], eps: float | None, most: float) -> Fraction:
    """The exact sum of the radii, each counted up to `most`, or with `eps` how many reach it."""
    return sum((Fraction(radius >= eps if eps else min(radius, most)) for radius in radii), Fraction(0))


def _share(number: float) -> Fraction:
    """The fraction that was meant, so that 5/6 of six samples is five."""
    simplest = Fraction(number).limit_denominator(10**9)
    return simplest if float(simplest) == number else Fraction(as_written(number))
