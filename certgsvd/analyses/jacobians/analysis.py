"""From a network and a domain to a bracket on each partial derivative."""

from typing import Any

import torch
from torch import Tensor

from certgsvd.analyses.jacobians.result import Jacobian, required_ends
from certgsvd.calls import public
from certgsvd.core.errors import InputError, ProofFailure
from certgsvd.core.graph.graph import rule_for
from certgsvd.core.graph.poles import require_covered
from certgsvd.core.jacobians.check import has_secants
from certgsvd.core.jacobians.secants import SECANT_RULES
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.frontends.arguments import Inputs, Model, on_domain
from certgsvd.options import Effort, choose, deadline_after, gap_for, resolve_device
from certgsvd.search.cost import pass_cost
from certgsvd.search.crown.domains import find_ranges
from certgsvd.search.jacobians import costs
from certgsvd.search.jacobians.budget import WORK, Budget, Ending, shortfall
from certgsvd.search.jacobians.entries import Slopes, bracket_entries

FOR_SIGNS = "The search only decided a requirement, so narrower brackets may be provable."
# Proving one end's slope takes about so many plain passes.
SLOPE_PASSES = 12


@public
@standard_settings()
@torch.no_grad()
def jacobian(
    network: Model,
    example: Tensor | None = None,
    *,
    domain: Inputs = None,
    gap: float | None = None,
    required: Any = None,
    effort: str = Effort.BALANCED,
    timeout: float | None = None,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Jacobian:
    """Prove bounds on each partial derivative over the domain, and find slopes that come close to them.

    They are about the real-valued function. The domain is split until each bound lies near an attained slope:
    within `gap` times the steepest of its output. With `required`, signs as `Jacobian.verdict` takes them,
    the search only decides those. `effort` limits the work, unless `timeout` gives the seconds for it.
    """
    network, domain = on_domain(network, example, domain)
    effort, deadline = choose(Effort, effort), None if timeout is None else deadline_after(timeout)
    patient, gap = gap is not None, gap_for(gap, effort, timeout is not None)
    graph, domain = network.graph.to(resolve_device(device)), domain.fitted(network.input_shape)
    for node in graph.nodes[1:]:
        rule_for(node, SECANT_RULES)
    if not has_secants(graph, domain):
        raise InputError("the domain pins every input, so there is no derivative to bound; widen it")
    wanted = None if required is None else required_ends(required, network, domain).flatten().to(graph.device)
    ranges = find_ranges(graph, domain)[0]
    require_covered(graph, ranges)
    measure = costs.measure_for(graph, domain.fitted(network.input_shape, graph.device), None)
    symbols, shape = costs.symbol_count(graph, ranges), (2, network.output_size, len(measure.free))
    too_large = InputError(
        f"{shape[1]:,} × {shape[2]:,} derivatives through {symbols:,} nonlinear terms are too many to bound; "
        "pin more inputs, or take a smaller domain"
    )
    slope_work = SLOPE_PASSES * torch.Size(shape).numel() * pass_cost(graph)
    if costs.piece_work(measure, symbols) + slope_work > WORK[Effort.THOROUGH] / 4:
        raise too_large
    slopes = Slopes(measure, seed)
    try:
        bounds, tree, ending = bracket_entries(
            slopes, gap, wanted, Budget(effort, deadline, patient), progress
        )
    except ProofFailure as failure:
        raise too_large from failure
    attained, steps = slopes.proved(bounds)
    if (attained > bounds).any():
        raise AssertionError("a slope was seen outside its proved bounds")
    notes = (
        [FOR_SIGNS] if wanted is not None else [] if ending is Ending.REACHED else [shortfall(ending, effort)]
    )
    ends = {"bounds": bounds, "attained": attained, "starts": slopes.starts.int(), "steps": steps}
    ends = {key: part.view(shape).cpu() for key, part in ends.items()}
    return Jacobian(network, domain, ends, slopes.points.cpu(), tree, tuple(notes))
