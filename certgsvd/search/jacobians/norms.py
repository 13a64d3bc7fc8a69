"""Closes the bracket on a Lipschitz constant by splitting. The worst pieces also give steeper witnesses."""

import math
from dataclasses import dataclass

import torch

from certgsvd.core.errors import ProofFailure, UnsupportedModel
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph
from certgsvd.core.jacobians.check import Measure, check_jacobian, has_secants
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.options import Progress
from certgsvd.core.trees.tree import Tree
from certgsvd.options import Effort
from certgsvd.search.jacobians import costs
from certgsvd.search.jacobians.budget import WORK, Budget, Ending
from certgsvd.search.jacobians.splitting import TASK, Splitting
from certgsvd.search.witness.digits import Witness
from certgsvd.search.witness.pairs import steepest_at

# In L2, splitting is not tried unless the work buys so many pieces. One piece can help in the other norms.
LEAST_PIECES = 64
# Nor is it tried on more symbols than this, unless the free inputs are few or most neurons are stable.
FEW_SYMBOLS, FEW_INPUTS, FEW_UNSTABLE = 64, 12, 0.25
# The bounds aim this far below what is asked, so that a certificate's rounded bound meets it too.
RESERVE = 2.0**-19


@dataclass(frozen=True)
class Goal:
    """The search ends at an upper bound of 1 + `gap` times the witness, or once `limit` is decided."""

    gap: float
    limit: float | None

    def enough(self, lower: float) -> float:
        if self.limit is not None and lower > self.limit:
            return math.inf
        return max((1 + self.gap) * lower, self.limit or 0.0) / (1 + RESERVE)


@dataclass(frozen=True)
class Closed:
    """The `tree` proves `upper`. There is none where splitting proved nothing better."""

    witness: Witness
    ending: Ending
    tree: Tree | None = None
    upper: float = math.inf


def worth_splitting(
    graph: Graph, domain: Domain, ranges: Ranges, norm: float, budget: Budget
) -> Measure | None:
    """How to bound the pieces, unless even the first costs too much, or none can be expected to help."""
    if not has_secants(graph, domain):
        return None
    measure, symbols = costs.measure_for(graph, domain, norm), costs.symbol_count(graph, ranges)
    work, neurons = costs.piece_work(measure, symbols), sum(graph.nodes[i].size for i in graph.nonlinear)
    most = WORK[Effort.THOROUGH if budget.deadline else budget.effort]
    if norm != 2:
        return measure if work * 4 <= max(most, WORK[Effort.BALANCED] / LEAST_PIECES) else None
    narrow = domain.is_bounded and (len(measure.free) <= FEW_INPUTS or symbols <= FEW_UNSTABLE * neurons)
    hopeful = narrow or symbols <= FEW_SYMBOLS or budget.patient or budget.deadline
    return measure if hopeful and work * LEAST_PIECES <= most else None


@torch.no_grad()
def close_bracket(
    measure: Measure, upper: float, witness: Witness, goal: Goal, budget: Budget, progress: Progress
) -> Closed:
    """From an `upper` bound that is proved otherwise."""
    graph, domain, norm = measure.graph, measure.domain, measure.norm or 2.0
    one = torch.ones(1, dtype=torch.float64, device=graph.device)
    try:
        splitting = Splitting(measure, budget.limits, one * goal.enough(witness.slope), one)
    except (ProofFailure, UnsupportedModel):
        return Closed(witness, Ending.UNAFFORDABLE)

    def width(bound: float) -> float:
        return math.log(max(bound, 1e-300) / max(witness.slope, 1e-300))

    while True:
        witness = steepest_at(witness, graph, domain, splitting.take_points(), norm)
        enough, bound = goal.enough(witness.slope), float(splitting.bounds)
        splitting.enough = one * enough
        ending = Ending.REACHED if min(bound, upper) <= enough else None if splitting.going else Ending.STUCK
        if ending := ending or budget.ending(splitting.work, width(bound), width(upper)):
            break
        progress(TASK, budget.share(splitting.work))
        splitting.step()
    if not bound * (1 + RESERVE) < upper:
        return Closed(witness, ending)
    tree = splitting.tree()
    proved = float(check_jacobian(graph, domain, norm, tree, progress))
    return Closed(witness, ending, tree, proved) if proved < upper else Closed(witness, ending)
