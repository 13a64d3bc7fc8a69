"""Branch and bound on the ranges of a region's neurons: in float32, with each leaf checked by the core."""

from collections.abc import Iterator

import torch
from torch import Tensor

from certgsvd.core.trees.subproblems import Roots
from certgsvd.search.trees import narrowing
from certgsvd.search.trees.ascent import Ascent
from certgsvd.search.trees.branching import FIRST_STEPS, STEPS, checked, halved, improved, splittable
from certgsvd.search.trees.builder import Builder, rows_of
from certgsvd.search.trees.cases import Cases
from certgsvd.search.trees.frontier import Batch, joined, rows_in
from certgsvd.search.trees.programs import solved
from certgsvd.search.trees.relaxed import Relaxed
from certgsvd.search.trees.run import RESERVE, Run
from certgsvd.search.trees.tightening import tightened

# Before the ranges are narrowed, splitting gets this share of what that would cost; later, this one.
FIRST_PATIENCE, PATIENCE = 0.3, 1.5
# Each narrowing splits this many times more than the last.
GROWTH = 5
# The solutions of so many subproblems of a batch go to the attack.
ATTACKED = 32


def split_neurons(run: Run, roots: Roots, builder: Builder, cases: Batch) -> Iterator[None]:
    """Work on the open cases of one root, and pause after each batch.

    Where the tree keeps growing, the ranges are narrowed with more care, and the cases begin again.
    """
    node, clauses = cases["root"][:1], cases["clause"]
    model = Relaxed(roots, roots.whole()[node])
    if not model.affordable or run.work + FIRST_STEPS * len(clauses) * model.size > run.limits.work:
        return
    model, splits, patience = model.build(), 0, FIRST_PATIENCE
    run.spend(len(model.entries) * run.pass_work)
    while len(clauses := clauses[~run.settled[clauses]]) and not run.over:
        search, cost = NeuronSplitting(run, builder, model, node, clauses), narrowing.cost(run, model, splits)
        start, size = run.work, 0
        while search.cases.going:
            search.advance()
            yield
            if run.work - start > patience * cost / 2 and not size:
                size = len(search.cases.frontier)
            if 0 < patience * cost < run.work - start and run.work + 2 * cost < run.limits.work:
                if len(search.cases.frontier) > size:
                    break
                start, size = run.work - patience * cost / 2, 0
        else:
            return
        del search
        model, node = narrowing.narrowed(run, builder, model, node, splits)
        splits, patience = max(GROWTH * splits, GROWTH), PATIENCE


class NeuronSplitting:
    def __init__(self, run: Run, builder: Builder, model: Relaxed, node: Tensor, clauses: Tensor) -> None:
        self.run, self.builder, self.ascent = run, builder, Ascent(model)
        # About what the check's allowances for rounding take from a bound.
        self.allowance = 0.0
        count = run.obligation.clauses.limits.shape[1]
        first = self.ascent.start(len(clauses)) | {"clause": clauses, "depth": 0 * clauses}
        first["weights"] = first["t"].new_full((len(clauses), count), 1 / count)
        first["node"] = builder.cases(node.expand(len(clauses)), clauses)
        first = improved(run, self.ascent, first, FIRST_STEPS)
        self.cases = Cases(run, _stored(first))
        self.cases.frontier.take(len(clauses))
        first, self.bases = tightened(run, builder, self.ascent, first)
        self._keep_open(first)

    def advance(self) -> None:
        run, ascent = self.run, self.ascent
        batch = halved(ascent, self.builder, self.cases.frontier.take(ascent.batch_size(run.call_work) // 2))
        closing = []
        for steps in STEPS:
            batch = improved(run, ascent, batch, steps)
            hopeful = batch["bound"] > self.allowance
            closing.append(rows_in(batch, hopeful))
            batch = rows_in(batch, ~hopeful)
            if hopeful.all():
                break
        self._keep_open(joined([*closing, batch]))

    def _keep_open(self, batch: Batch) -> None:
        batch = self._unclosed(batch, batch["bound"] > self.allowance)
        self._attack(rows_in(batch, batch["bound"].argsort()[:ATTACKED]))
        if len((linear := rows_in(batch, ~splittable(batch)))["node"]):
            linear = solved(self.run, self.ascent, linear)
            linear = self._unclosed(linear, torch.ones_like(linear["node"], dtype=torch.bool))
            self._attack(linear)
            self.cases.abandoned[linear["clause"]] = True
        self.cases.frontier.put(_stored(rows_in(batch, splittable(batch))))
        self.cases.report()

    def _attack(self, batch: Batch) -> None:
        model = self.ascent.model
        points = model.reference.float().repeat(len(batch["x"]), 1)
        points[:, model.free] += batch["x"]
        self.run.attack_from(points, batch["clause"])

    def _unclosed(self, batch: Batch, hopeful: Tensor) -> Batch:
        """Less those of the hopeful subproblems that the core closes."""
        closed, size = torch.zeros_like(hopeful), self.ascent.model.reference.abs()
        for rows, steps, after, bounds in checked(
            self.run, self.ascent, batch, self.bases, hopeful.nonzero()[:, 0]
        ):
            closed[rows] = bounds > RESERVE * (after.level.abs() + after.normal.abs() @ size)
            self.builder.record(rows_of(steps, closed[rows]))
            self.allowance = max(float((batch["bound"][rows] - bounds).nan_to_num(0, 0, 0).median()), 0.0)
        return rows_in(batch, ~closed)


def _stored(batch: Batch) -> Batch:
    return {key: value for key, value in batch.items() if key != "x"} | {"priority": batch["bound"]}
