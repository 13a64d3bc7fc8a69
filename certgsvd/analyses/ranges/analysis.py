"""From a network and a domain to a bracket on each output's least and greatest value."""

from typing import Any

import torch
from torch import Tensor

from certgsvd.analyses.radius.defaults import arithmetic_for
from certgsvd.analyses.ranges.result import Ranges, checked_limits
from certgsvd.calls import public
from certgsvd.core.options import Arithmetic, Progress, silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.frontends.arguments import Inputs, Model, on_domain
from certgsvd.options import DEFAULT_GAP, Effort, checked_number, choose, deadline_after, resolve_device
from certgsvd.search.ranges import Brackets
from certgsvd.search.trees.engine import WORK, Limits

FOR_LIMITS = "The search only decided a requirement, so narrower ranges may be provable."


@public
@standard_settings()
@torch.no_grad()
def output_range(
    network: Model,
    example: Tensor | None = None,
    *,
    domain: Inputs = None,
    gap: float = DEFAULT_GAP,
    required: tuple[Any, Any] | None = None,
    effort: str = Effort.BALANCED,
    timeout: float | None = None,
    arithmetic: str | None = None,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Ranges:
    """Prove bounds on each output over a bounded domain, and find inputs that come close to them.

    The bounds hold for the real-valued function and for execution in `arithmetic`, by default the model's.
    The search stops once each proved range is at most 1 + `gap` times as wide as the attained one. With
    `required`, a lower and an upper limit as `Ranges.verdict` takes them, it only decides those.
    `effort` limits the work, unless `timeout` gives the seconds that this call may take.
    """
    network, domain = on_domain(network, example, domain)
    effort, arithmetic = choose(Effort, effort), arithmetic_for(network, arithmetic)
    limits = Limits(work=WORK[effort]) if timeout is None else Limits(deadline=deadline_after(timeout))
    gap = checked_number(gap, "--gap")
    size, graph = network.output_size, network.graph.to(resolve_device(device))
    wanted = None if required is None else checked_limits(*required, size)
    brackets = Brackets(
        graph, domain.fitted(network.input_shape, graph.device), arithmetic, limits, seed, progress
    )
    brackets.start()
    if wanted is None:
        notes = _shortfalls(brackets, gap, brackets.close(gap), effort, timeout is not None)
    else:
        brackets.reach(torch.cat([wanted[0], -wanted[1]]))
        notes = [FOR_LIMITS]
    if (brackets.bounds > brackets.attained + 1e-6 * brackets.spreads.maximum(brackets.attained.abs())).any():
        raise AssertionError("an output was seen outside its proved range")
    points = [brackets.points[end] for end in range(2 * size)]
    return Ranges(
        network,
        domain.fitted(network.input_shape),
        arithmetic,
        brackets.bounds[:size],
        0.0 - brackets.bounds[size:],
        brackets.attained[:size],
        0.0 - brackets.attained[size:],
        points[:size],
        points[size:],
        brackets.trees,
        tuple(notes),
    )


def _shortfalls(
    brackets: Brackets, gap: float, floors: torch.Tensor, effort: Effort, timed: bool
) -> list[str]:
    """Why some gaps are wider than was asked, and what would help."""
    gaps, arithmetic = brackets.attained - brackets.bounds, brackets.arithmetic
    wide = gaps > gap / 2 * brackets.spreads
    exact = "" if arithmetic is Arithmetic.REAL else "; --arithmetic real bounds the exact function alone"
    if not brackets.over:
        ended = "The search could split no further; a smaller domain would help."
    elif timed:
        ended = "The time ran out; a longer --timeout or a smaller domain would help."
    else:
        more = "--effort thorough, " * (effort is not Effort.THOROUGH)
        ended = f"The effort's work ran out; {more}--timeout SECONDS or a smaller domain would help."
    said = {
        f"Some outputs have no proved bound, since a value may overflow{exact}.": gaps.isinf(),
        f"Rounding keeps some ranges wider than --gap asks{exact}.": wide
        & gaps.isfinite()
        & (gaps <= floors),
        f"Some ranges are wider than --gap asks. {ended}": wide & gaps.isfinite() & (gaps > floors),
    }
    return [sentence for sentence, ends in said.items() if ends.any()]
