"""Tightens a case's ranges by its own cut, before any neuron is split.

A bound that falls short still confines the counterexamples to a corner of the region. The ranges there are
narrower, and give a better bound and a smaller corner. That is repeated for as long as it pays.
"""

from dataclasses import replace

import torch

from certgsvd.core.trees.subproblems import Subproblems
from certgsvd.search.trees.ascent import Ascent
from certgsvd.search.trees.branching import STEPS, improved
from certgsvd.search.trees.builder import Builder
from certgsvd.search.trees.frontier import Batch, joined, rows_in
from certgsvd.search.trees.inputs import CALLS, pass_work
from certgsvd.search.trees.run import RESERVE, Run

# A case goes on while a round takes this share off its bound.
LEAST_GAIN = 0.04
# A cut that leaves more than this share of the box's extent along it narrows nothing.
SHALLOWEST = 0.4
# A round may cost this share of all the work so far.
MOST_SHARE = 0.5


def tightened(run: Run, builder: Builder, ascent: Ascent, batch: Batch) -> tuple[Batch, Subproblems]:
    """The cases that stay open, each at a new node, and the subproblems that their `base` refers to."""
    roots, size = ascent.model.roots, ascent.model.roots.graph.input.size
    parts, refines, before = ascent.subproblems(batch, ascent.model.base), False, 1e30 * batch["bound"]
    state, left, bases = roots.inherited(parts), [], []
    while True:
        steps = replace(ascent.steps(batch), refines=refines)
        bounds, cut = roots.bound(parts, state, steps.duals(slice(None), parts.low.shape[1]))
        builder.record(steps)
        spread = (cut.normal[:, 0].abs() * (parts.high - parts.low)[:, :size]).sum(1)
        parts = roots.clipped(replace(parts, normal=cut.normal[:, 0], level=cut.level[:, 0]))
        closed = (bounds[:, 0] > RESERVE * (spread + parts.level.abs())) | parts.empty
        batch = rows_in(batch, ~closed)
        parts, batch["node"] = parts[~closed], builder.rests(batch["node"])
        going = (-bounds[:, 0] < SHALLOWEST * spread) & (bounds[:, 0] > (1 - LEAST_GAIN) * before)
        each = pass_work(roots, state)
        affordable = not run.over and each * int(going[~closed].sum()) < MOST_SHARE * run.work
        going, before = going[~closed] & affordable, bounds[~closed, 0]
        left.append(rows_in(batch, ~going))
        bases.append(parts[~going])
        if not going.any():
            break
        (parts, state), before, refines = roots.refined(parts[going]), before[going], True
        run.spend(len(parts) * each, CALLS * len(roots.graph.nodes))
        ranges = {"low": parts.low[:, ascent.entries].float(), "high": parts.high[:, ascent.entries].float()}
        batch = improved(run, ascent, rows_in(batch, going) | ranges, 2 * sum(STEPS))
    batch = joined(left)
    return batch | {"base": torch.arange(len(batch["node"]), device=bounds.device)}, Subproblems.joined(bases)
