"""Decides requirements on outputs: a property, a range, or monotonicity.

Each search ends as soon as it has decided, so the lower efforts would only repeat its start.
"""

import math
from typing import Any

from certgsvd.analyses.jacobians.analysis import jacobian
from certgsvd.analyses.jacobians.result import required_ends, signs_for
from certgsvd.analyses.prove.analysis import prove
from certgsvd.analyses.ranges.analysis import output_range
from certgsvd.core.errors import InputError
from certgsvd.core.jacobians.check import free_positions
from certgsvd.domains import in_words
from certgsvd.gate import requirements, vacuity
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.decision import Decision
from certgsvd.options import Verdict
from certgsvd.reporting import properties
from certgsvd.reporting.advice import Advice
from certgsvd.reporting.derivatives import DerivativeTable
from certgsvd.reporting.ranges import RangeTable


def holds_property(wanted: requirements.HoldsProperty, candidate: Candidate) -> Decision:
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


def within_range(wanted: requirements.OutputRange, candidate: Candidate) -> Decision:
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


def monotone(wanted: requirements.Monotone, candidate: Candidate) -> Decision:
    network, domain, effort = candidate.network, candidate.fitted_domain, candidate.efforts[-1]
    vacuity.require_two_points(domain)
    inputs = wanted.inputs or free_positions(network.graph, domain).tolist()
    signs = signs_for(network, 1 if wanted.monotone == "increasing" else -1, inputs, wanted.outputs)
    found = jacobian(network, required=signs, effort=effort, timeout=wanted.timeout, **candidate.options)
    finding = DerivativeTable.of(found).worst(required_ends(signs, network, domain))
    scope = f"That is for {in_words(domain)}, in exact arithmetic."
    return Decision(found.verdict(signs), finding, scope, None, None, None, effort, found)
