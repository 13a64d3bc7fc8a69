"""Subproblems with nothing left to split are linear programs, which HiGHS solves. Only its duals are kept."""

import numpy as np
import torch

from certgsvd.search.trees.ascent import Ascent
from certgsvd.search.trees.branching import FIRST_STEPS, improved
from certgsvd.search.trees.frontier import Batch, joined, rows_in
from certgsvd.search.trees.run import Run

# What a program costs, in multiply-adds: once, and for each entry of its matrix.
START_WORK, ENTRY_WORK = 5e7, 1e4
# Where no program applies, the ascent goes on for this many times its first steps.
LONGER = 8


def solved(run: Run, ascent: Ascent, batch: Batch) -> Batch:
    """With the best weights and multipliers, and the solution `x`."""
    if not ascent.is_polyhedral:
        return improved(run, ascent, batch, LONGER * FIRST_STEPS)
    parts = [rows_in(batch, slice(row, row + 1)) for row in range(len(batch["node"]))]
    return joined([part if run.over else _solved(run, ascent, part) for part in parts])


def _solved(run: Run, ascent: Ascent, one: Batch) -> Batch:
    """Minimise the most by which a row of the clause, or a split, is missed."""
    from scipy.optimize import linprog

    clause, rows = (part.double() for part in ascent.affine_rows(one))
    above, below = (one["high"] < ascent.high)[0], (one["low"] > ascent.low)[0]
    limits = torch.cat([0 * clause[:, 0], one["high"][0, above], -one["low"][0, below]])
    matrix = torch.cat([clause, rows[above], -rows[below]]).cpu().numpy()
    ends = limits.cpu().numpy() - matrix[:, -1]
    matrix[:, -1], cost = -1, np.eye(1, matrix.shape[1], matrix.shape[1] - 1)[0]
    run.spend(START_WORK + ENTRY_WORK * matrix.size)
    if not (np.isfinite(matrix).all() and np.isfinite(ends).all()):
        return one
    box = [*zip(ascent.floor.tolist(), ascent.ceiling.tolist(), strict=True), (None, None)]
    found = linprog(cost, matrix, ends, bounds=box)
    if not found.success:
        return one
    duals, x = (torch.from_numpy(part).to(one["m"]) for part in (-found.ineqlin.marginals, found.x[:-1]))
    weights, upper, lower = duals.split([len(clause), int(above.sum()), int(below.sum())])
    m = torch.zeros_like(one["m"])
    m[0, above] += upper
    m[0, below] -= lower
    return one | {
        "weights": weights[None],
        "m": m,
        "x": x[None],
        "bound": one["bound"].new_tensor([found.fun]),
    }
