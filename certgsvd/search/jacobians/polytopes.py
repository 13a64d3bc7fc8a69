"""The neuron splits of a subproblem as half-spaces of inputs, and whether they leave anything of its box."""

from dataclasses import replace

import torch
from torch import Tensor

from certgsvd.core.crown.backward import entry_bounds
from certgsvd.core.crown.rows import Rows
from certgsvd.core.crown.windows import Part
from certgsvd.core.trees.subproblems import Roots, Subproblems

# The interior-point method's steps, how much each aims to shrink the gap, and how near a wall it may go.
STEPS, SHRINK, STRIDE = 14, 0.1, 0.98
# A polytope counts as empty if its best point misses by this share of the box.
MISSED = 1e-9


def survey(roots: Roots, parts: Subproblems, moved: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """Multipliers (B, entries) for the ends that splits have `moved`, and a point (B, inputs) well inside.

    `moved` (B, 2, entries) has the upper ends, and then the lower. The multipliers prove the subproblem
    empty if it is so, and otherwise give the deepest cut.
    """
    normals, levels, ends = _half_spaces(roots, parts, moved)
    low, high = (end[:, : normals.shape[2]] for end in (parts.low, parts.high))
    points, spread = (low + high) / 2, (high - low)[:, free] / 2
    levels, normals = levels - (normals @ points[..., None])[..., 0], normals[..., free] * spread[:, None]
    scales = normals.norm(dim=2) + 1e-6 * levels.abs()
    usable = (scales > 0) & scales.isfinite()
    normals, levels = (
        (normals / scales[..., None]).where(usable[..., None], 0),
        (levels / scales).where(usable, 1e6),
    )
    x, missed, duals = deepest_point(normals, levels)
    deepest = (levels / normals.abs().sum(2)).argmin(1, keepdim=True)
    duals = duals.where(missed[:, None] > MISSED, torch.zeros_like(duals).scatter_(1, deepest, 1))
    weights = (duals / scales).where(usable & (duals > 1e-9), 0)
    weights = (weights / weights.amax(1, keepdim=True)).nan_to_num(0)
    upper, lower = weights.new_zeros(moved.flatten(1).shape).scatter_add_(1, ends, weights).chunk(2, 1)
    points[:, free] += spread * x.clamp(-1, 1)
    return upper - lower, points


def _half_spaces(roots: Roots, parts: Subproblems, moved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """normals·x ≤ levels, as (B, M, inputs) and (B, M), and the flat place of each end. Spare ones are 0."""
    graph, count = roots.graph, int(moved.sum((1, 2)).max())
    slots = moved.flatten(1).cumsum(1).view_as(moved).where(moved, 0)
    normals, levels = (parts.low.new_zeros(len(parts), count + 1, *n) for n in ((graph.input.size,), ()))
    state = roots.inherited(parts)
    for index, place in roots.places.items():
        own, node = slots[..., place].flatten(1), graph.nodes[index]

        def record(a: Tensor, rows: Rows, part: Part, own: Tensor = own) -> Tensor:
            samples = rows.samples[:, None]
            normals[samples, own[samples, rows.ids]] = rows.widened(a, part, None, graph.input.size)
            return torch.zeros_like(a[..., 0])

        offsets = entry_bounds(replace(state, at_input=record), node, 0, own > 0)
        reference = state.known[index].reference.reshape(len(parts), -1)
        room = torch.cat([parts.high[:, place] - reference, reference - parts.low[:, place]], 1)
        levels.scatter_(1, own, room - offsets)
    levels += (normals @ state.known[0].reference.reshape(len(parts), -1, 1))[..., 0]
    places = torch.arange(moved[0].numel(), device=moved.device).expand(len(parts), -1)
    return (
        normals[:, 1:],
        levels[:, 1:],
        slots.new_zeros(levels.shape).scatter_(1, slots.flatten(1), places)[:, 1:],
    )


def deepest_point(normals: Tensor, levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Minimises t with normals·x − t ≤ levels and |x| − t ≤ 1, by a primal-dual interior-point method.

    For (B, M, n) and (B, M), returns x (B, n), t (B,) and the duals (B, M) of the first rows.
    """
    batch, count, size = normals.shape
    eye = torch.eye(size).to(normals).expand(batch, -1, -1)
    rows = torch.nn.functional.pad(torch.cat([normals, eye, -eye], 1), (0, 1), value=-1)
    levels = torch.nn.functional.pad(levels, (0, 2 * size), value=1)[..., None]
    z, cost = rows.new_zeros(2, batch, size + 1, 1)
    z[:, -1], cost[:, -1] = 1 - levels.amin(1), 1
    slacks = levels - rows @ z
    duals = torch.nn.functional.normalize(1 / slacks, p=1)
    for _ in range(STEPS):
        aim, weights = SHRINK * (slacks * duals).mean(1, keepdim=True) / slacks, duals / slacks
        step = torch.linalg.solve_ex(rows.mT @ (weights * rows), -cost - rows.mT @ aim)[0].nan_to_num(0, 0, 0)
        used = rows @ step
        change = aim - duals + weights * used
        primal, dual = (
            STRIDE / r.amax(1, keepdim=True).clamp(min=STRIDE) for r in (used / slacks, -change / duals)
        )
        z, slacks, duals = z + primal * step, slacks - primal * used, duals + dual * change
    return z[:, :-1, 0], z[:, -1, 0], duals[:, :count, 0]
