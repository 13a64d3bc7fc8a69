"""Decides clauses by branch and bound: a counterexample, a checked proof tree, or neither."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.crown.batching import full_chunk, samples_at_once
from certgsvd.core.errors import ProofFailure
from certgsvd.core.options import Progress, silent
from certgsvd.core.trees.check import check_tree
from certgsvd.core.trees.obligations import Obligation
from certgsvd.core.trees.subproblems import Roots
from certgsvd.core.trees.tree import Steps, Tree
from certgsvd.options import Effort
from certgsvd.search.crown import refining
from certgsvd.search.crown.recording import Recording
from certgsvd.search.trees.builder import Builder
from certgsvd.search.trees.frontier import Batch, joined, rows_in
from certgsvd.search.trees.inputs import CALLS, InputSplitting, free_inputs, parts_of, weigh
from certgsvd.search.trees.neurons import split_neurons
from certgsvd.search.trees.run import Confirm, Limits, Run

__all__ = ["WORK", "Confirm", "Limits", "Outcome", "decide"]

# A core does about 2e10 in a second.
WORK = {Effort.FAST: 4e10, Effort.BALANCED: 6e11, Effort.THOROUGH: 1.2e13}
# Free inputs are split if they are at most FEW, and neurons if they are more than FEWEST. Between, the two
# race.
FEWEST_INPUTS, FEW_INPUTS = 8, 64


@dataclass(frozen=True, eq=False)
class Outcome:
    """`trees` have passed the check, and show that the clauses in the mask `proved` (C,) never hold.

    `counterexamples` are by clause. The rest is unchecked: the `share` of the search that is done, and for
    each clause the `lowest` bound on the most by which an input misses a row, which is infinite if it is
    proved.
    """

    trees: list[Tree]
    proved: Tensor
    counterexamples: dict[int, Tensor]
    share: float
    lowest: Tensor
    work: float


@torch.no_grad()
def decide(
    obligation: Obligation,
    confirm: Confirm,
    limits: Limits,
    *,
    seed: int = 0,
    progress: Progress = silent,
    clauses: Tensor | None = None,
    stop_at_counterexample: bool = True,
) -> Outcome:
    """Work on the `clauses` with those numbers, or on all. `confirm` picks the real counterexamples."""
    graph, owners = obligation.graph, obligation.clauses.regions
    wanted = torch.full_like(owners, clauses is None, dtype=torch.bool)
    if clauses is not None:
        wanted[clauses] = True
    run = Run(obligation, confirm, limits, wanted, seed, progress, stop_at_counterexample)
    trees, proved = [], torch.zeros(len(owners), dtype=torch.bool, device="cpu")
    for regions in owners[wanted].unique().split(samples_at_once(graph, full_chunk(graph))):
        tree = None if run.over else _search(run, regions)
        if tree is not None and not (run.stops and run.counterexamples):
            try:
                proved[check_tree(obligation, tree, progress)] = True
                trees.append(tree)
            except ProofFailure:
                # The search keeps a reserve against this. What fails the check all the same stays unknown.
                run.lowest[torch.isin(owners, regions)] = -math.inf
    return Outcome(trees, proved, run.counterexamples, run.share, run.lowest.cpu(), run.work)


def _search(run: Run, regions: Tensor) -> Tree | None:
    """A tree for the clauses of those regions that it settles, if there are any."""
    graph = run.obligation.graph
    recording = Recording(graph, refining.within_budget(graph))
    roots = Roots(run.obligation, regions, recording.refiner)
    builder = Builder(regions, recording.marks, roots.lookback)
    run.spend(
        len(regions) * min(refining.refinement_cost(graph) / 4, refining.SAMPLE_WORK),
        CALLS * len(graph.nodes),
    )
    clauses = (run.wanted & torch.isin(run.obligation.clauses.regions, regions)).nonzero()[:, 0]
    cases = joined(
        [
            _cases(run, roots, builder, part)
            for part in clauses.split(samples_at_once(graph, full_chunk(graph)))
        ]
    )
    if len(cases["clause"]):
        run.attack_afresh(cases["clause"])
        cases = rows_in(cases, ~run.refuted[cases["clause"]])
    free, searches = free_inputs(parts_of(cases), graph.input.size).sum(1), []
    if (chosen := (free > 0) & (free <= FEW_INPUTS)).any() and not run.over:
        searches.append(iter(InputSplitting(run, roots, builder, rows_in(cases, chosen))))
    chosen = (free == 0) | (free > FEWEST_INPUTS)
    groups = (rows_in(cases, chosen & (cases["root"] == root)) for root in cases["root"][chosen].unique())
    searches.append(itertools.chain.from_iterable(split_neurons(run, roots, builder, own) for own in groups))
    _race(run, builder, searches)
    done = run.cases[clauses][run.cases[clauses] >= 0]
    return builder.tree(done) if len(done) else None


def _race(run: Run, builder: Builder, searches: list[Iterator[None]]) -> None:
    """Give each search an equal share of the work."""
    spent = dict.fromkeys(searches, 0.0)
    while spent and not run.over and builder.bytes < run.limits.memory:
        search, before = min(spent, key=spent.__getitem__), run.work
        if next(search, search) is search:
            del spent[search]
        else:
            spent[search] += run.work - before


def _cases(run: Run, roots: Roots, builder: Builder, clauses: Tensor) -> Batch:
    """Bound those clauses by their roots' pass, and return the ones that stay open."""
    rows = torch.searchsorted(roots.regions, run.obligation.clauses.regions[clauses])
    parts, nodes = parts_of(vars(roots.whole()[rows]) | {"clause": clauses}), builder.cases(rows, clauses)
    count = run.obligation.clauses.limits.shape[1]
    even = torch.full((len(clauses), count), 1 / count, dtype=torch.float32, device=rows.device)
    parts, weights, bounds = weigh(roots, parts, roots.inherited(parts), even)
    builder.record(Steps(nodes, False, weights, {}, None))
    run.spend(len(clauses) * count * run.pass_work, CALLS * len(roots.graph.nodes) / 4)
    closed = bounds > 0
    run.cases[clauses], run.shares[clauses] = nodes.where(closed, -1), closed.double()
    run.lowest[clauses] = bounds.where(~closed, math.inf)
    return rows_in(vars(parts) | {"weights": weights, "bound": bounds}, ~closed)
