"""Decides one requirement by the rule for its kind, and says what to do if it is not proved."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from certgsvd.analyses.gsvd.result import GSVD
from certgsvd.analyses.prove.result import Answer
from certgsvd.gate import constants, outputs, radii, requirements
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.decision import Decision
from certgsvd.reporting import failures

RULES: dict[type, Callable[[Any, Candidate], Decision]] = {
    requirements.MaxLipschitz: constants.max_lipschitz,
    requirements.LipschitzBaseline: constants.lipschitz_baseline,
    requirements.MaxSigma: constants.max_sigma,
    requirements.MinCertified: radii.min_certified,
    requirements.MinRadius: radii.min_radius,
    requirements.MinMeanRadius: radii.min_mean_radius,
    requirements.RadiusBaseline: radii.radius_baseline,
    requirements.HoldsProperty: outputs.holds_property,
    requirements.OutputRange: outputs.within_range,
    requirements.Monotone: outputs.monotone,
}


def decide(requirement: requirements.Table, candidate: Candidate) -> Decision:
    decision = RULES[type(requirement)](requirement, candidate)
    if decision.verdict == "proved":
        return decision
    if isinstance(decision.evidence, Answer):
        # An undecided property's finding has its own remedies.
        return replace(decision, remedy=failures.REFUTED * (decision.verdict == "refuted"))
    timed = isinstance(requirement, requirements.OutputRange | requirements.Monotone) and bool(
        requirement.timeout
    )
    advice = decision.advice or (lambda _: failures.on_effort(decision.verdict, decision.effort, timed=timed))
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
