"""Multipliers that make the output ellipsoid's volume least, by the low-rank ascent. Untrusted.

Let M be that ellipsoid's matrix. The gradient of log det M in the multipliers is that of tr(WMW), for the
*whitening* W = M^(−1/2) held fixed. The dual of making that trace least is the ascent's own problem, with the
sum of the singular values of the whitened output WY in place of its length. At the optimum those singular
values are proportional to the eigenvalues of WMW, so each step also corrects W.
"""

import math

import torch
from torch import Tensor

from certgsvd.core.graph.graph import Graph
from certgsvd.search.ellipsoids.ascent import Ascent, Multipliers

# The share of the way to the new estimate of M that a step goes.
DAMPING = 0.4
# No axis counts as shorter than this share of the longest: float32 resolves no more.
LEAST_AXIS = 1e-4


class VolumeAscent(Ascent):
    """det W is 1, so `gain` tends to the geometric mean of the axes. Each output needs its own column."""

    def __init__(self, graph: Graph, columns: int, dtype: torch.dtype, seed: int) -> None:
        size = graph.output.size
        super().__init__(graph, size + columns // 2, dtype, seed)
        self.estimate = torch.eye(size, dtype=torch.float64, device=graph.device)
        self.whitening, self.unevenness = self.estimate.to(dtype), 1.0

    def step(self) -> None:
        values, axes = torch.linalg.eigh(self.estimate)
        lengths = (values / values[-1]).clamp(min=LEAST_AXIS**2).sqrt()
        lengths = lengths / lengths.log().mean().exp()
        self.root, self.whitening = (axes * lengths) @ axes.T, ((axes / lengths) @ axes.T).to(self.dtype)
        super().step()

    def excess(self, multipliers: Multipliers, most_steps: int, tolerance: float) -> float:
        # The longest whitened axis exceeds the gain while W is not exact, and for good where M is singular.
        whitening, self.whitening = self.whitening, self.whitening / math.sqrt(self.unevenness)
        found = super().excess(multipliers, most_steps, tolerance)
        self.whitening = whitening
        return found

    def _read(self, y: Tensor) -> Tensor:
        return (y.flatten(1) @ self.whitening).view_as(y)

    def _measured(self, y: Tensor) -> tuple[float, Tensor]:
        if not (y.isfinite().all() and y.any()):
            return math.nan, y
        left, values, right = torch.linalg.svd(y.flatten(1).double(), full_matrices=False)
        shares, half = values / values.mean(), right @ self.root
        self.estimate, self.unevenness = (half.T * (1 - DAMPING + DAMPING * shares)) @ half, float(shares[0])
        root = math.sqrt(len(values))
        return float(values.sum()) / root, (left @ right / root).to(y).view_as(y)
