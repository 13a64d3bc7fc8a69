"""The moves of a search on neurons: bound a batch, split it, and have the core check it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from certgsvd.core.crown.batching import full_chunk, samples_at_once
from certgsvd.core.trees.check import bounded
from certgsvd.core.trees.subproblems import Subproblems
from certgsvd.core.trees.tree import Steps
from certgsvd.search.trees.ascent import Ascent
from certgsvd.search.trees.builder import Builder
from certgsvd.search.trees.frontier import Batch, joined, rows_in
from certgsvd.search.trees.run import Run

# The ascent's steps from no parameters, and from a parent's. Between the latter, what is closed drops out.
FIRST_STEPS, STEPS = 30, (3, 4)
# Besides its steps, an ascent costs about so many for its lines and its scores.
OTHER_STEPS = 3
# The check of a leaf costs so many plain passes, and so many tensor operations for each node.
CHECK_PASSES, CHECK_CALLS = 12, 50


def improved(run: Run, ascent: Ascent, batch: Batch, steps: int) -> Batch:
    """After so many steps. Each subproblem has its `choice` of a row to split, or −1, and the `point`."""
    parts, size = [], ascent.batch_size(run.call_work)
    for first in range(0, len(batch["node"]), size):
        found = ascent.run(rows_in(batch, slice(first, first + size)), 0 if run.over else steps)
        run.spend(len(found["node"]) * (steps + OTHER_STEPS) * ascent.step_work)
        run.spend(0, (steps + OTHER_STEPS) * ascent.step_calls)
        scores, points = found.pop("scores"), found.pop("points")
        scores = scores.nan_to_num(0) * ((found["low"] < points) & (points < found["high"]))
        # The added column stands for no split.
        choice = torch.nn.functional.pad(scores, (1, 0)).argmax(1, keepdim=True)
        point = torch.nn.functional.pad(points, (1, 0)).gather(1, choice)
        parts.append(found | {"choice": choice[:, 0] - 1, "point": point[:, 0]})
    return joined(parts)


def splittable(batch: Batch) -> Tensor:
    return batch["choice"] >= 0


def halved(ascent: Ascent, builder: Builder, batch: Batch) -> Batch:
    """The halves of subproblems that are splittable."""
    both = ascent.split(batch, batch["choice"], batch["point"])
    nodes = builder.split(batch["node"], ascent.entries[batch["choice"]], batch["point"].double())
    return both | {"node": nodes, "depth": both["depth"] + 1}


def checked(
    run: Run, ascent: Ascent, batch: Batch, bases: Subproblems, rows: Tensor
) -> Iterator[tuple[Tensor, Steps, Subproblems, Tensor]]:
    """Those rows in chunks, each with its steps, and the subproblems and bounds that the core finds."""
    roots = ascent.model.roots
    for part in rows.split(samples_at_once(roots.graph, full_chunk(roots.graph))) if len(rows) else ():
        own = rows_in(batch, part)
        parts, steps = ascent.subproblems(own, bases), ascent.steps(own)
        run.spend(CHECK_PASSES * len(part) * run.pass_work, CHECK_CALLS * len(roots.graph.nodes))
        yield part, steps, *bounded(roots, parts, steps, slice(None))
