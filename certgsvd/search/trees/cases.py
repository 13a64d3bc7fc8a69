"""The search below some cases of a tree: their open subproblems, and what that means for the run."""

import math

import torch
from torch import Tensor

from certgsvd.search.trees.frontier import Batch, Frontier
from certgsvd.search.trees.run import Run


class Cases:
    """`first` has a subproblem for each case. A case is `abandoned` if one of its leaves cannot be split."""

    def __init__(self, run: Run, first: Batch) -> None:
        self.run, self.clauses, self.nodes = run, first["clause"], first["node"]
        self.frontier = Frontier(first, run.limits.memory)
        self.abandoned = torch.zeros_like(run.wanted)

    @property
    def going(self) -> bool:
        self.frontier.drop(self.run.settled | self.abandoned)
        return bool(len(self.frontier)) and not (self.run.over or self.frontier.full)

    def report(self) -> None:
        """Tell the run how far each case has come."""
        run, frontier = self.run, self.frontier
        live = ~(run.settled | self.abandoned)[self.clauses]
        clauses, nodes, own = self.clauses[live], self.nodes[live], frontier.column("clause")

        def gathered(values: Tensor, start: float, how: str) -> Tensor:
            return torch.full_like(run.shares, start).scatter_reduce_(0, own, values.double(), how)[clauses]

        left = gathered(0.5 ** frontier.column("depth"), 0, "sum")
        run.shares[clauses] = run.shares[clauses].maximum(1 - left)
        run.lowest[clauses] = run.lowest[clauses].fmax(gathered(frontier.column("bound"), math.inf, "amin"))
        done = ~torch.isin(clauses, own)
        run.cases[clauses[done]] = nodes[done]
        run.progress("Splitting", run.share)
