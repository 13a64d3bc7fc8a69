"""Radii by the model's quadratic form: which samples and rivals get the iteration, and for how long."""

import math

import torch
from torch import Tensor

from certgsvd.core.errors import ProofFailure
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import FORM, ROUTES, Proofs
from certgsvd.search.radii.best import BestRadii
from certgsvd.search.radii.form_iteration import Iteration
from certgsvd.search.radii.proofs import rows_of

# A proof stores a byte or more for each neuron.
MOST_NEURONS = 2**18
# The entries of nodes that a batch of rows holds. A CPU is quickest while they stay in its cache.
BATCH_ENTRIES = {"cpu": 2**20, "cuda": 2**26}
# The form mostly proves about this many times what the constants do.
FIRST_GAIN = 1.25
# A proof's ball is this much larger than the radius that is hoped for.
HEADROOM = 1.1
# A row is finished once it proves this share of that radius.
CONVERGED = 0.995
# A row gives up on a goal that is this many times that radius.
HOPELESS = 1.04


def form_applies(query: Query) -> bool:
    graph = query.graph
    neurons = sum(math.prod(graph.nodes[index].input_shapes[0]) for index in graph.nonlinear)
    if query.constants is None or query.norm != 2 or neurons > MOST_NEURONS:
        return False
    try:
        return bool(query.constants.form) or query.domain.is_bounded
    except ProofFailure:
        return False


def widen(
    best: BestRadii, labels: Tensor, samples: Tensor, eps: Tensor | None, stages: tuple[int, ...]
) -> None:
    """Raise the radii of those samples: to `eps` where the form gets there, or without it as far as it goes.

    `stages` are the steps between two checks. The nearest rival goes first; the others need only match it.
    """
    nearest = best.table[samples].argmin(1)
    goals = best.table.new_full((len(samples),), math.inf) if eps is None else eps
    _prove(best, labels, samples, nearest, goals, stages, give_up=eps is not None)
    reached = best.table[samples, nearest]
    goals = reached if eps is None else goals.where(reached >= eps, 0)
    rows, rivals = (best.table[samples] < goals[:, None]).nonzero().T
    _prove(best, labels, samples[rows], rivals, goals[rows], stages, give_up=eps is not None)


def _prove(
    best: BestRadii,
    labels: Tensor,
    samples: Tensor,
    rivals: Tensor,
    goals: Tensor,
    stages: tuple[int, ...],
    give_up: bool,
) -> None:
    query = best.query
    size = max(BATCH_ENTRIES[samples.device.type] // sum(node.size for node in query.graph.nodes), 1)
    for part in torch.arange(len(samples), device=samples.device).split(size) if len(samples) else ():
        own, rival, goal = samples[part], rivals[part], goals[part]
        guess = FIRST_GAIN * best.by_constants[own, rival]
        iteration = Iteration(query, best.x[own], best.specs[own, rival], best.room[own, rival], guess)
        for steps in stages:
            decisions, hoped = iteration.run(steps)
            balls = (HEADROOM * hoped.minimum(goal)).nan_to_num(0, 0, 0)
            proofs = Proofs(FORM, own, balls, {**decisions, "rival": rival})
            radii = ROUTES[FORM].check(query, best.x[own], labels[own], proofs)
            best.record_radii(own, rows_of(FORM, balls, proofs.decisions, None), radii)
            proved = best.table[own, rival]
            if give_up:
                going = (proved < goal) & (HOPELESS * hoped > goal)
            else:
                going = (proved < goal) & (proved < CONVERGED * hoped)
            if not going.any():
                break
            own, rival, goal = own[going], rival[going], goal[going]
            iteration.keep(going)
