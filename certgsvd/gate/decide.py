"""Decides one requirement: the cheapest method and effort first, and no sample more than it takes."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from decimal import MAX_EMAX, ROUND_FLOOR, Decimal, localcontext
from fractions import Fraction
from functools import partial
from typing import Any

from certgsvd.analyses.gsvd.analysis import gsvd
from certgsvd.analyses.gsvd.result import GSVD
from certgsvd.analyses.jacobians.analysis import jacobian
from certgsvd.analyses.jacobians.result import Jacobian, required_ends, signs_for
from certgsvd.analyses.lipschitz.analysis import STOPPED_EARLY
from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.analyses.prove.analysis import prove
from certgsvd.analyses.prove.result import Answer
from certgsvd.analyses.radius.analysis import radius
from certgsvd.analyses.radius.result import Radii
from certgsvd.analyses.ranges.analysis import output_range
from certgsvd.analyses.ranges.result import Ranges
from certgsvd.core.errors import InputError
from certgsvd.core.gsvd import MOST_SKEW
from certgsvd.core.jacobians.check import free_positions
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.domains import in_words
from certgsvd.frontends.data import Samples
from certgsvd.gate import baselines, requirements, vacuity
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.question import Question
from certgsvd.options import Effort, Method, Objective, Verdict
from certgsvd.reporting import failures, properties
from certgsvd.reporting.advice import Advice
from certgsvd.reporting.claims import lipschitz_title
from certgsvd.reporting.derivatives import DerivativeTable
from certgsvd.reporting.ranges import RangeTable
from certgsvd.reporting.scope import Scope, diameter
from certgsvd.runs.findings import Findings
from certgsvd.search.radii.search import ROUNDS
from certgsvd.search.trees.engine import WORK

# A bracket whose ends are within this ratio leaves more effort nothing to gain.
TIGHT = 1.01
# Undecided samples are split this many times further, while that takes at most so many properties' work.
MORE_SPLITTING, SPLITTING_SHARE = 8, 10


@dataclass(frozen=True, eq=False)
class Decision:
    """The quantity lies between `lower` and `upper`. `effort` is the last one that was tried.

    `finding` gives the figures, and `scope` what they are about. Constants and radii have a quantity, as σ
    does, and `advice` on training. `remedy` says what to do about a failure.
    """

    verdict: Verdict
    finding: str
    scope: str
    lower: float | None
    upper: float | None
    limit: float | None
    effort: Effort
    evidence: LipschitzBound | Radii | Answer | Ranges | Jacobian | GSVD
    advice: Callable[[failures.Subject], str] | None = None
    remedy: str = ""

    @property
    def message(self) -> str:
        return " ".join(filter(None, (self.finding, self.scope, self.remedy)))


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


def decide(requirement: requirements.Table, candidate: Candidate) -> Decision:
    decision = RULES[type(requirement)](requirement, candidate)
    if decision.verdict == "proved" or isinstance(decision.evidence, Answer):
        return decision
    advice = decision.advice or (lambda _: failures.on_effort(decision.verdict, decision.effort))
    note = failures.note(requirement, decision.verdict, advice)
    evidence, notes = decision.evidence, (*decision.evidence.notes, note)
    if isinstance(evidence, GSVD):
        evidence.notes = notes
    else:
        evidence = replace(evidence, notes=notes)
    return replace(
        decision,
        finding=decision.finding + " It is not refuted either." * (decision.verdict == "not proved"),
        remedy=advice(candidate.subject),
        evidence=evidence,
    )


def _bound_at_most(limit: Decimal, wanted: requirements.OnConstant, candidate: Candidate) -> Decision:
    verdict: Verdict
    domain = candidate.fitted_domain
    vacuity.require_two_points(domain)
    for method, effort in [(Method.BLOCKS, Effort.FAST), *((Method.ELLIPSOID, e) for e in candidate.efforts)]:
        last = (method, effort) == (Method.ELLIPSOID, candidate.effort)
        timeout = wanted.timeout if last else None
        bound = candidate.bound(method, effort, wanted.norm, min(float(limit), sys.float_info.max), timeout)
        steeper = Decimal(bound.lower) > limit
        verdict = "proved" if bound.exact_upper.value <= limit else "refuted" if steeper else "not proved"
        if verdict != "not proved":
            break
    if not last and STOPPED_EARLY not in bound.notes and bound.upper > TIGHT * bound.lower:
        bound = replace(bound, notes=(*bound.notes, STOPPED_EARLY))
    # Rounded like the figure that decides, so that the two never seem to contradict the verdict.
    rounded = text_up if verdict == "proved" else text_down
    finding = (
        f"The {lipschitz_title(wanted.norm)} is at most {bound.exact_upper}, and a witness shows at least "
        f"{text_down(bound.lower)}; the limit is {rounded(limit)}."
    )
    scope = f"The constant is for {in_words(domain)}, in exact arithmetic."
    advice = partial(failures.on_bound, bound, float(limit), verdict, effort)
    return Decision(verdict, finding, scope, bound.lower, bound.upper, float(limit), effort, bound, advice)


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


def _typed(number: float) -> Decimal:
    """The number as it was written."""
    return Decimal(repr(number))


def _share(number: float) -> Fraction:
    """The fraction that was meant, so that 5/6 of six samples is five."""
    simplest = Fraction(number).limit_denominator(10**9)
    return simplest if float(simplest) == number else Fraction(_typed(number))


def _lipschitz_baseline(wanted: requirements.LipschitzBaseline, candidate: Candidate) -> Decision:
    stored = baselines.stored_bound(wanted.lipschitz_baseline, wanted.norm, candidate)
    with localcontext(rounding=ROUND_FLOOR, Emax=MAX_EMAX):
        limit = stored * (1 + _typed(wanted.tolerance))
    return _bound_at_most(limit, wanted, candidate)


def _radius_baseline(wanted: requirements.RadiusBaseline, candidate: Candidate) -> Decision:
    question = Question.of(wanted, candidate)
    stored = baselines.stored_radii(wanted, candidate, question)
    across = diameter(candidate.fitted_domain, float(wanted.norm))
    least = _total(stored, wanted.eps, across) / len(stored) * (1 - Fraction(_typed(wanted.tolerance)))
    if not least:
        raise InputError(
            f"the baseline {wanted.radius_baseline} certifies no sample here, so every model would pass; "
            "use a smaller eps or another baseline"
        )
    return _radii_at_least(least, wanted.eps, question, candidate)


def _property(wanted: requirements.HoldsProperty, candidate: Candidate) -> Decision:
    # The search ends as soon as it has decided, so the lower efforts would only repeat its start.
    effort, options = candidate.efforts[-1], candidate.options
    bounded = options.pop("domain").is_bounded
    answer = prove(
        candidate.network,
        wanted.property,
        effort=effort,
        timeout=wanted.timeout,
        arithmetic=wanted.arithmetic,
        **options,
    )
    remedy = [Advice(answer.reason, answer.remedies).remedy] if answer.remedies else []
    scope = ["The property states its own inputs, so the model's domain plays no part."] * bounded
    verdict: Verdict = "not proved" if answer.verdict == "unknown" else answer.verdict
    said, about = " ".join([properties.finding(answer), *remedy]), " ".join([*scope, *answer.notes])
    return Decision(verdict, said, about, None, None, None, effort, answer)


def _output_range(wanted: requirements.OutputRange, candidate: Candidate) -> Decision:
    network, effort = candidate.network, candidate.efforts[-1]
    if (wanted.output or 0) >= network.output_size:
        raise InputError(f"there is no output {wanted.output}: they are 0 to {network.output_size - 1}")
    chosen = range(network.output_size) if wanted.output is None else [wanted.output]
    low, high = (
        [limit if output in chosen else none for output in range(network.output_size)]
        for limit, none in zip(wanted.output_range, (-math.inf, math.inf), strict=True)
    )
    options: dict[str, Any] = {"effort": effort, "timeout": wanted.timeout, "arithmetic": wanted.arithmetic}
    ranges = output_range(network, required=(low, high), **options, **candidate.options)
    table = RangeTable.of(ranges)

    def excess(output: int) -> tuple[float, float]:
        """By how much its values, and then its bounds, pass the limits. The worst output is the one named."""
        lowest, least, most, highest = table.ends[output]
        seen = max(low[output] - least, most - high[output], 0)
        return seen, max(
            filter(lambda by: not math.isnan(by), (low[output] - lowest, highest - high[output]))
        )

    output, lowest, least, most, highest = table.rows[max(chosen, key=excess)]
    finding = (
        f"Output {output} takes values from {least} to {most}, and is proved within [{lowest}, {highest}]."
    )
    scope = f"The range is for {table.scope}."
    return Decision(ranges.verdict(low, high), finding, scope, None, None, None, effort, ranges)


def _monotone(wanted: requirements.Monotone, candidate: Candidate) -> Decision:
    network, domain, effort = candidate.network, candidate.fitted_domain, candidate.efforts[-1]
    vacuity.require_two_points(domain)
    inputs = wanted.inputs or free_positions(network.graph, domain).tolist()
    signs = signs_for(network, 1 if wanted.monotone == "increasing" else -1, inputs, wanted.outputs)
    found = jacobian(network, required=signs, effort=effort, timeout=wanted.timeout, **candidate.options)
    finding = DerivativeTable.of(found).worst(required_ends(signs, network, domain))
    scope = f"That is for {in_words(domain)}, in exact arithmetic."
    return Decision(found.verdict(signs), finding, scope, None, None, None, effort, found)


def _max_sigma(wanted: requirements.MaxSigma, candidate: Candidate) -> Decision:
    verdict: Verdict
    network, domain, limit = candidate.network, candidate.fitted_domain, _typed(wanted.max_sigma)
    vacuity.require_two_points(domain)
    if wanted.index > network.output_size:
        raise InputError(f"there is no σ at index {wanted.index}: they are 1 to {network.output_size}")
    first = wanted.index == 1
    objectives = [Objective.LARGEST] if first else [Objective.VOLUME, Objective.LARGEST]
    tried, lower = [], 0.0
    for effort, objective in itertools.product(candidate.efforts, objectives):
        tried.append(
            gsvd(network, slack=wanted.slack, objective=objective, effort=effort, **candidate.options)
        )
        svd = min(tried, key=lambda own: float(own.sigma[wanted.index - 1]))
        # A witness bounds σ₁ of every GSVD from below, but a later σ only for its own U.
        seen = float(tried[-1].sigma_witness.max()) if first else 0.0
        # The last factor outweighs the skew of both GSVDs' U, and the rounding here.
        lower = max(lower, seen / math.sqrt(1 - wanted.slack) * (1 - 4 * MOST_SKEW))
        upper = float(svd.sigma[wanted.index - 1])
        verdict = (
            "proved" if Decimal(upper) <= limit else "refuted" if Decimal(lower) > limit else "not proved"
        )
        if verdict != "not proved":
            break
    shown = f", and a witness shows that no GSVD's is below {text_down(lower)}" * bool(lower)
    rounded = text_up if verdict == "proved" else text_down
    finding = f"At index {wanted.index}, σ is {text_up(upper)}{shown}; the limit is {rounded(limit)}."
    scope = f"That is for {in_words(domain)}, in exact arithmetic."
    return Decision(verdict, finding, scope, lower, upper, float(limit), effort, svd)


RULES: dict[type, Callable[[Any, Candidate], Decision]] = {
    requirements.MaxLipschitz: lambda r, candidate: _bound_at_most(_typed(r.max_lipschitz), r, candidate),
    requirements.MinCertified: lambda r, candidate: _radii_at_least(
        _share(r.min_certified), r.eps, Question.of(r, candidate), candidate
    ),
    requirements.MinRadius: lambda r, candidate: _radii_at_least(
        Fraction(1), r.min_radius, Question.of(r, candidate), candidate
    ),
    requirements.MinMeanRadius: lambda r, candidate: _radii_at_least(
        Fraction(_typed(r.min_mean_radius)), None, Question.of(r, candidate), candidate
    ),
    requirements.LipschitzBaseline: _lipschitz_baseline,
    requirements.RadiusBaseline: _radius_baseline,
    requirements.HoldsProperty: _property,
    requirements.OutputRange: _output_range,
    requirements.Monotone: _monotone,
    requirements.MaxSigma: _max_sigma,
}
