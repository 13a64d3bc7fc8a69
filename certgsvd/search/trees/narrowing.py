"""Narrows the ranges of a region's stages, first to last, each end by a small tree of its own.

With no split, an end's bound is that of the linear program. The opposite of each new end is a side of the
trunk, and the rest has them all.
"""

import math

import torch
from torch import Tensor

from certgsvd.core.trees.subproblems import Subproblems
from certgsvd.core.trees.tree import ABOVE, BELOW
from certgsvd.search.trees.ascent import Ascent
from certgsvd.search.trees.branching import (
    CHECK_PASSES,
    FIRST_STEPS,
    OTHER_STEPS,
    STEPS,
    checked,
    halved,
    improved,
    splittable,
)
from certgsvd.search.trees.builder import Builder
from certgsvd.search.trees.frontier import Batch, joined, rows_in
from certgsvd.search.trees.relaxed import Relaxed
from certgsvd.search.trees.run import RESERVE, Run


def cost(run: Run, model: Relaxed, splits: int) -> float:
    """About the work of `narrowed`. It is 0 if there is nothing to narrow."""
    steps, total = FIRST_STEPS + 2 * splits * (sum(STEPS) + OTHER_STEPS), 0.0
    for depth in range(1, len(model.stages)):
        ascent, ends = Ascent(model, depth), 2 * len(model.stages[depth].inputs.bias)
        total += steps * (ends * ascent.step_work + ascent.step_calls * run.call_work)
        total += ends * (1 + splits) * CHECK_PASSES * run.pass_work
    return total


def narrowed(run: Run, builder: Builder, model: Relaxed, node: Tensor, splits: int) -> tuple[Relaxed, Tensor]:
    """The model on narrower ranges, and the node (1,) of the trunk that has them, below the given one."""
    for index in [stage.node.index for stage in model.stages[1:]]:
        depth = next((place for place, stage in enumerate(model.stages) if stage.node.index == index), 0)
        if depth and not run.over:
            base, node = _narrow_stage(run, builder, Ascent(model, depth), node, splits)
            model = Relaxed(model.roots, base).build()
    return model, node


def _narrow_stage(
    run: Run, builder: Builder, ascent: Ascent, node: Tensor, splits: int
) -> tuple[Subproblems, Tensor]:
    model, stage = ascent.model, ascent.target_stage
    assert stage is not None
    count, base = len(stage.inputs.bias), model.base
    ends = torch.arange(2 * count, device=node.device)
    lower, entries = ends < count, model.entries[stage.rows].repeat(2)
    signs, values = torch.where(lower, 1.0, -1.0).float(), base.low.new_zeros(2 * count)
    sides = builder.add(node.expand(2 * count), torch.where(lower, BELOW, ABOVE), entries, values)
    first = {"node": sides, "end": ends, "target": ends % count, "sign": signs, "depth": 0 * ends}
    leaves = improved(run, ascent, ascent.start(2 * count) | first, FIRST_STEPS)
    for _ in range(splits):
        if run.over:
            break
        leaves = _split_worst(run, builder, ascent, leaves, count)
    # The bounds are linear in the sides' values, so one check at the old ends says how far each can move.
    old = torch.where(lower, base.low[0, entries], base.high[0, entries])
    far = torch.where(lower, base.high[0, entries], base.low[0, entries])
    gains = torch.full_like(old, math.inf)
    for rows, steps, _, bounds in checked(
        run, ascent, leaves, base, torch.arange(len(leaves["end"]), device=node.device)
    ):
        gains.scatter_reduce_(0, leaves["end"][rows], bounds, "amin")
        builder.record(steps)
    # Where nothing is gained, the side lies beyond the old end, and is empty.
    gains = gains.fmax(signs * (old - far))
    values.copy_(far + signs * (gains - RESERVE * (old.abs() + far.abs())))
    rest = builder.rests(node)
    return base.narrowed(0 * ends, entries, values, lower), rest


def _split_worst(run: Run, builder: Builder, ascent: Ascent, leaves: Batch, count: int) -> Batch:
    """Split the worst leaf of each end, unless the row is proved to have one sign."""
    worst = (
        leaves["bound"]
        .new_full((2 * count,), math.inf)
        .scatter_reduce_(0, leaves["end"], leaves["bound"], "amin")
    )
    useful = (worst.view(2, count) < 0).all(0).repeat(2)
    chosen = (leaves["bound"] == worst[leaves["end"]]) & splittable(leaves) & useful[leaves["end"]]
    if not chosen.any():
        return leaves
    return joined(
        [
            rows_in(leaves, ~chosen),
            improved(run, ascent, halved(ascent, builder, rows_in(leaves, chosen)), sum(STEPS)),
        ]
    )
