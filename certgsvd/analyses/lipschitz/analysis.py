"""From a network to a bracket on its Lipschitz constant."""

import math
from dataclasses import replace

from torch import Tensor

from certgsvd.analyses.lipschitz.formula import describe
from certgsvd.analyses.lipschitz.growth import stored_figures
from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.lipschitz.figures import figures_of, witness_growth
from certgsvd.core.lipschitz.norms import in_norm
from certgsvd.core.lipschitz.pins import with_pins
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.core.rigor.scalar import UpperBound
from certgsvd.frontends.arguments import Inputs, Model, on_domain
from certgsvd.frontends.custom import blame_rules
from certgsvd.options import Effort, Method, checked_number, choose, deadline_after, gap_for, resolve_device
from certgsvd.search.crown.domains import find_ranges
from certgsvd.search.ellipsoids.matrices import block_bounds
from certgsvd.search.ellipsoids.methods import upper_bound
from certgsvd.search.jacobians.budget import Budget, Ending, shortfall
from certgsvd.search.jacobians.norms import Closed, Goal, close_bracket, worth_splitting
from certgsvd.search.witness.pairs import find_witness

NORMS = {"1": 1.0, "2": 2.0, "inf": math.inf}
# The note by which a certificate is known to be a weak baseline. Stored ones hold these words.
STOPPED_EARLY = "The search stopped once a requirement was decided, so a better figure may be provable."


@public
@standard_settings()
def lipschitz(
    network: Model,
    example: Tensor | None = None,
    *,
    domain: Inputs = None,
    norm: float | str = 2,
    gap: float | None = None,
    limit: float | None = None,
    effort: str = Effort.BALANCED,
    timeout: float | None = None,
    method: str = Method.ELLIPSOID,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> LipschitzBound:
    """Prove lower ≤ sup ‖f(x) − f(x′)‖/‖x − x′‖ ≤ upper over the domain, rounding included.

    The `norm`, 1, 2 or "inf", measures both inputs and outputs. `lower` is the slope between two inputs of
    the domain, the witness. For `upper`, the `method` "blocks" multiplies the layers' own constants;
    "ellipsoid" carries an ellipsoid around f(x) − f(x′) through the layers, with multipliers that approach
    those of the semidefinite program LipSDP; "sdp" solves that program, for small models.

    After "ellipsoid", the domain is split until upper ≤ (1 + `gap`)·lower, or until it is decided whether
    the constant is at most `limit`. `effort` limits that work, unless `timeout` gives the seconds after which
    splitting must be over. `seed` fixes every random start.
    """
    network, domain = on_domain(network, example, domain)
    effort, method = choose(Effort, effort), choose(Method, method)
    deadline = None if timeout is None else deadline_after(timeout)
    limit = None if limit is None else checked_number(limit, "--max")
    usual = Goal(gap_for(gap, effort, timeout is not None), None)
    goal = usual if limit is None else Goal(0.0 if gap is None else usual.gap, limit)
    if isinstance(norm, bool) or (order := NORMS.get(str(norm).removesuffix(".0"))) is None:
        raise InputError(f"unknown norm {norm!r}: choose from {', '.join(NORMS)}")
    if method is not Method.ELLIPSOID and (gap is not None or timeout is not None):
        raise InputError(f"--method {method} does not split the domain, so it takes no --gap or --timeout")
    graph, domain = network.graph.to(resolve_device(device)), domain.fitted(network.input_shape)
    graph = with_pins(graph, domain)
    ranges, refined = find_ranges(graph, domain)
    units = block_bounds(graph, ranges, progress)
    proof, notes = upper_bound(graph, units, ranges, method, effort, seed, progress)
    proof = replace(proof, evidence=refined.added_to(proof.evidence))
    upper = in_norm(graph, ranges, proof.upper, proof.ellipsoid, order)
    closed = Closed(find_witness(graph, domain, effort, seed, progress, order), Ending.UNAFFORDABLE)
    budget, placed = Budget(effort, deadline, gap is not None), domain.fitted(graph.input.shape, graph.device)
    measure = worth_splitting(graph, placed, ranges, order, budget) if method is Method.ELLIPSOID else None
    if float(upper) <= goal.enough(closed.witness.slope):
        closed = replace(closed, ending=Ending.REACHED)
    elif measure:
        closed = close_bracket(measure, float(upper), closed.witness, goal, budget, progress)
    witness, upper = closed.witness, UpperBound.of(closed.upper) if closed.tree else upper
    if witness.slope > float(upper):
        blame_rules(graph)
        raise AssertionError(f"the witness's slope {witness.slope} exceeds the bound {upper}")
    if closed.ending is not Ending.REACHED:
        notes += [shortfall(closed.ending, effort)] * (gap is not None or timeout is not None)
    elif measure and float(upper) > usual.enough(witness.slope):
        notes.append(STOPPED_EARLY)
    used = method if proof.evidence.sections else Method.BLOCKS
    figures = figures_of(units, proof.reach, witness_growth(graph, witness.pair))
    stored = stored_figures(figures, graph, witness.pair)
    block_bound, formula = UpperBound.of(figures.block_bound), describe(figures.blocks)
    return LipschitzBound(
        network,
        domain,
        order,
        upper,
        proof,
        closed.tree,
        str(used),
        block_bound,
        formula,
        witness,
        stored,
        tuple(notes),
    )
