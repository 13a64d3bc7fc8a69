"""Decides requirements on the Lipschitz constant and on σ, with the cheapest method and effort first."""

import itertools
import math
import sys
from dataclasses import replace
from decimal import MAX_EMAX, ROUND_FLOOR, Decimal, localcontext
from functools import partial

from certgsvd.analyses.gsvd.analysis import gsvd
from certgsvd.analyses.lipschitz.analysis import STOPPED_EARLY
from certgsvd.core.errors import InputError
from certgsvd.core.gsvd import MOST_SKEW
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.domains import in_words
from certgsvd.gate import baselines, requirements, vacuity
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.decision import TIGHT, Decision, as_written
from certgsvd.options import Effort, Method, Objective, Verdict
from certgsvd.reporting import failures
from certgsvd.reporting.claims import lipschitz_title


def max_lipschitz(wanted: requirements.MaxLipschitz, candidate: Candidate) -> Decision:
    return _bound_at_most(as_written(wanted.max_lipschitz), wanted, candidate)


def lipschitz_baseline(wanted: requirements.LipschitzBaseline, candidate: Candidate) -> Decision:
    stored = baselines.stored_bound(wanted.lipschitz_baseline, wanted.norm, candidate)
    with localcontext(rounding=ROUND_FLOOR, Emax=MAX_EMAX):
        limit = stored * (1 + as_written(wanted.tolerance))
    return _bound_at_most(limit, wanted, candidate)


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


def max_sigma(wanted: requirements.MaxSigma, candidate: Candidate) -> Decision:
    verdict: Verdict
    network, domain, limit = candidate.network, candidate.fitted_domain, as_written(wanted.max_sigma)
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
