"""Chooses where a subproblem is split, and bounds its halves."""

import torch
from torch import Tensor

from certgsvd.search.trees.ascent import Ascent
from certgsvd.search.trees.builder import Builder
from certgsvd.search.trees.frontier import Batch, joined, rows_in
from certgsvd.search.trees.run import Run
from certgsvd.search.trees.stages import K


def improved(run: Run, ascent: Ascent, batch: Batch, steps: int, pace: float = 1.0) -> Batch:
    """After so many steps. Each subproblem has its best `choices` of rows to split, and their `cuts`."""
    found = ascent.run(batch, steps, pace)
    run.spend((steps + 3) * len(found["bound"]) * ascent.step_work, (steps + 3) * ascent.step_calls)
    scores, points = found.pop("scores"), found.pop("points")
    inside = (found["low"] < points) & (points < found["high"])
    best, choices = (scores.nan_to_num(0) * inside).topk(min(K["strong"], ascent.rows))
    return found | {"choices": choices.where(best > 0, -1), "cuts": points.gather(1, choices)}


def halved(run: Run, ascent: Ascent, builder: Builder, batch: Batch) -> Batch:
    """The halves of subproblems that each have a choice. Of several choices, a short trial picks one."""
    count, width = batch["choices"].shape
    rows, place = torch.arange(count, device=batch["node"].device), torch.zeros_like(batch["node"])
    if width > 1:
        trial = ascent.split(
            rows_in(batch, rows.repeat_interleave(width)),
            batch["choices"].flatten().relu(),
            batch["cuts"].flatten(),
        )
        gains = (
            improved(run, ascent, trial, K["sstep"])["bound"].view(2, count, width) - batch["bound"][:, None]
        )
        gains = gains.relu() + 1e-3 * batch["bound"].abs()[:, None]
        place = (gains.prod(0) * (batch["choices"] >= 0)).nan_to_num(0).argmax(1)
    chosen, points = batch["choices"][rows, place], batch["cuts"][rows, place]
    both = ascent.split(batch, chosen, points)
    return both | {
        "node": builder.split(batch["node"], ascent.entries[chosen], points.double()),
        "depth": both["depth"] + 1,
    }


def splittable(batch: Batch) -> Tensor:
    return (batch["choices"][:, :1] >= 0).any(1)
