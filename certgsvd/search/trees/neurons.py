"""Branch and bound on the ranges of a region's neurons: in float32, with each leaf checked by the core."""

import torch
from torch import Tensor

from certgsvd.core.crown.batching import full_chunk, samples_at_once
from certgsvd.core.trees.check import bounded
from certgsvd.core.trees.subproblems import Roots
from certgsvd.search.trees.ascent import Ascent
from certgsvd.search.trees.branching import halved, improved, splittable
from certgsvd.search.trees.builder import Builder, rows_of
from certgsvd.search.trees.frontier import Batch, Frontier, joined, rows_in
from certgsvd.search.trees.narrowing import narrowed
from certgsvd.search.trees.relaxed import Relaxed
from certgsvd.search.trees.run import RESERVE, Run
from certgsvd.search.trees.stages import K


def split_neurons(run: Run, roots: Roots, builder: Builder, cases: Batch) -> None:
    """For open cases of one root."""
    node, clauses = cases["root"][:1], cases["clause"]
    model = Relaxed(roots, roots.whole()[node])
    if not model.affordable:
        return
    model.build()
    for splits, work in zip([None, *K["rounds"]], [0, *K["tries"]]):
        if splits is not None:
            model, node = narrowed(run, builder, model, node, splits)
        if K.get("v"):
            print("  ", splits, len(model.entries), run.work / 2e10)
        NeuronSplitting(run, builder, model, node, clauses).advance(run.work + work)
        clauses = clauses[~(run.proved | run.given_up)[clauses]]
        if run.over or not len(clauses):
            return


class NeuronSplitting:
    def __init__(self, run: Run, builder: Builder, model: Relaxed, node: Tensor, clauses: Tensor) -> None:
        self.run, self.builder, self.ascent, self.clauses = run, builder, Ascent(model), clauses
        # About what the check's allowances for rounding take from a bound.
        self.allowance = 0.0
        count = run.obligation.clauses.limits.shape[1]
        first = self.ascent.start(len(clauses)) | {"clause": clauses, "depth": 0 * clauses}
        first["weights"] = first["t"].new_full((len(clauses), count), 1 / count)
        first["node"] = builder.cases(node.expand(len(clauses)), clauses)
        first = self._slim(improved(run, self.ascent, first, K["nsteps"]))
        self.frontier = Frontier(first, run.limits.memory)
        self.frontier.put(self._still_open(self.frontier.take(len(clauses))))
        run.note(clauses, self.frontier)
        if K.get("v"):
            print("   root", first["bound"].min())

    def advance(self, until: float) -> None:
        run, ascent = self.run, self.ascent
        while len(self.frontier) and not (run.over or run.work >= until or self.frontier.full):
            batch = self.frontier.take(K["batch"] // 2)
            run.given_up[batch["clause"][~splittable(batch)]] = True
            if splittable(batch).any():
                batch, closing = halved(run, ascent, self.builder, rows_in(batch, splittable(batch))), []
                for steps in K["steps"]:
                    batch = improved(run, ascent, batch, steps)
                    closing.append(rows_in(batch, batch["bound"] > self.allowance))
                    if not len((batch := rows_in(batch, ~(batch["bound"] > self.allowance)))["node"]):
                        break
                model = ascent.model
                points = model.reference.float().repeat(len(batch["x"][:32]), 1)
                points[:, model.free] += batch["x"][:32]
                run.attack_from(points, batch["clause"][:32])
                self.frontier.put(self._still_open(self._slim(joined([*closing, batch]))))
            run.note(self.clauses, self.frontier)

    @staticmethod
    def _slim(batch: Batch) -> Batch:
        return {key: value for key, value in batch.items() if key != "x"} | {"priority": batch["bound"]}

    def _still_open(self, batch: Batch) -> Batch:
        """Less the subproblems that the core closes."""
        roots, closed = self.ascent.model.roots, torch.zeros_like(batch["node"], dtype=torch.bool)
        hopeful, graph = (batch["bound"] > self.allowance).nonzero()[:, 0], roots.graph
        for rows in hopeful.split(samples_at_once(graph, full_chunk(graph))) if len(hopeful) else ():
            parts, steps = self.ascent.as_proof(rows_in(batch, rows))
            after, bounds = bounded(roots, parts, steps, slice(None))
            closed[rows] = bounds > RESERVE * (
                after.level.abs() + after.normal.abs() @ self.ascent.model.reference.abs()
            )
            self.builder.record(rows_of(steps, closed[rows]))
            self.run.spend(4 * len(rows) * self.run.pass_work, 40 * len(graph.nodes))
            self.allowance = max(float((batch["bound"][rows] - bounds).nan_to_num(0, 0, 0).median()), 0.0)
        return rows_in(batch, ~closed)
