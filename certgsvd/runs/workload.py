"""How many samples make about a minute's work, by a cost model and not by the clock."""

from collections.abc import Container

from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import ANCHORED, CROWN, FORM, OPTIMISED, SPLITTING
from certgsvd.options import Effort
from certgsvd.search.attack import rounds as attack
from certgsvd.search.cost import pass_cost
from certgsvd.search.crown.refining import SAMPLE_WORK, refinement_cost
from certgsvd.search.radii import search
from certgsvd.search.radii.bisection import MOST_TRIALS

# The multiply-adds that one core, or one GPU, gets through in a minute of these searches.
MINUTE = {"cpu": 1.2e12, "cuda": 6e13}
# A step with gradients costs so many plain passes, and an anchored search's pass so many checks.
GRADIENT_PASSES = 3
SEARCH_CHECKS = 4
# A step of the form's iteration costs so many, over all the rivals that need it.
FORM_PASSES = 4


def chunk_size(
    query: Query, effort: Effort, device_type: str, routes: Container[str], splitting: float = 1
) -> int:
    affordable = int(MINUTE[device_type] / sample_work(query, effort, routes, splitting))
    return max(min(affordable, query.chunk_size_on(device_type)), 1)


def sample_work(query: Query, effort: Effort, routes: Container[str], splitting: float = 1) -> float:
    """About the multiply-adds for a sample that each of the routes has to serve."""
    graph = query.graph
    rounds = [search.ROUNDS[rung] for rung in effort.rungs[1:]]
    work = sum(_attack_work(plan, pass_cost(graph)) for plan in attack.ROUNDS[: len(effort.rungs)])
    if FORM in routes:
        work += FORM_PASSES * sum(sum(plan.form_stages) for plan in rounds) * pass_cost(graph)
    if search.crown_is_affordable(query):
        margins, refinement = (query.classifier.margin_count + 1) * pass_cost(graph), refinement_cost(graph)
        work += (CROWN in routes) * MOST_TRIALS * (margins + min(refinement, SAMPLE_WORK))
        work += (SPLITTING in routes) * splitting * sum(plan.splitting_work for plan in rounds)
        for plan in rounds if OPTIMISED in routes else ():
            deep = plan.slope_steps * refinement <= plan.deep_work
            work += GRADIENT_PASSES * plan.slope_steps * (margins + deep * refinement)
    return work + _ellipsoid_work(query, rounds if ANCHORED in routes else [])


def _attack_work(plan: attack.Round, cost: float) -> float:
    steps = plan.rivals * plan.starts * plan.scouting_steps + plan.walks * plan.steps
    least_steps = 2 * plan.scouting_steps + plan.least_steps
    return max(min(plan.work, GRADIENT_PASSES * steps * cost), GRADIENT_PASSES * least_steps * cost)


def _ellipsoid_work(query: Query, rounds: list[search.Round]) -> float:
    cost = search.ellipsoid_cost(query) if rounds else None
    if cost is None:
        return 0.0
    passes = sum(plan.ellipsoid_passes for plan in rounds if cost.work <= plan.ellipsoid_cost.work)
    return SEARCH_CHECKS * passes * cost.work
