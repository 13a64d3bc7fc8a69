"""For pieces of all of Rⁿ: multipliers that prove one empty, and inputs that lie within them."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.crown import refinement
from certgsvd.core.graph.domain import Domain
from certgsvd.core.jacobians.check import Measure
from certgsvd.core.jacobians.unbounded import UnboundedRoots
from certgsvd.core.trees.subproblems import Subproblems
from certgsvd.search.jacobians import polytopes

# Inputs are sought within this distance of 0.
FAR = 1e3


def separating(roots: UnboundedRoots, part: Subproblems, moved: Tensor) -> Tensor:
    """Multipliers (entries,) for one subproblem's `moved` ends (2, entries), by a linear program.

    They weigh each end's excess, as a linear function of the nearest nonlinear nodes, into one that is
    positive at a corner of their ranges and rises along every unbounded edge. They are 0 if there are none.
    """
    from scipy.optimize import linprog

    sides, entries = moved.nonzero().T
    rows = F.one_hot(entries, moved.shape[1]).double() * (1 - 2 * sides[:, None])
    corner, edges = -torch.cat([part.high, -part.low])[moved], []
    usable = torch.ones_like(corner, dtype=torch.bool)
    for node, a in roots.substituted(rows):
        low, high = (end[0] for end in roots.box_of(part, node))
        below, above = low.isfinite(), high.isfinite()
        ends = low.where(below, high).nan_to_num(0, 0, 0), high.where(above, low).nan_to_num(0, 0, 0)
        corner = corner + torch.minimum(a.mid * ends[0], a.mid * ends[1]).sum(1)
        edges += [a.mid[:, below & ~above], -a.mid[:, above & ~below]]
        usable &= ~a.mid[:, ~below & ~above].any(1)
    if not usable.any() or not corner.isfinite().all():
        return rows.new_zeros(moved.shape[1])
    rises = torch.cat([corner[:, None], *edges], 1)[usable].T
    matrix = F.pad(-rises[rises.any(1)], (0, 1), value=1).cpu().numpy()
    count, margin = matrix.shape[1] - 1, np.eye(1, matrix.shape[1], matrix.shape[1] - 1)
    found = linprog(
        -margin[0], matrix, np.zeros(len(matrix)), 1 - margin, [1], [(0, None)] * count + [(0, 1)]
    )
    weights = found.x[:-1] if found.success and found.x[-1] > 0 else np.zeros(count)
    return torch.from_numpy(weights).to(rows) @ rows[usable]


def inner_points(measure: Measure, parts: Subproblems, moved: Tensor) -> Tensor:
    """(B, inputs). Each is deep within its subproblem, if the graph is linear there."""
    graph = measure.graph
    boxed = replace(measure, domain=Domain(-FAR, FAR).fitted(graph.input.shape, graph.device))
    roots = boxed.roots(parts.root.new_zeros(1), refinement.stored(graph, None, 1, None))
    whole = roots.whole()
    parts = replace(parts, low=parts.low.maximum(whole.low), high=parts.high.minimum(whole.high))
    return polytopes.survey(roots, parts, moved, measure.free)[1].nan_to_num(0).clamp(-FAR, FAR)
