"""The input directions that move a model's outputs, learnt from the local SVDs of the samples so far."""

import torch
from torch import Tensor

from certgsvd.blackbox.differences import Directions

# Learning stops once the space holds this share of the energy of the last few Jacobians, before it saw them.
# A gradient cut to that share gives a linear model a distance 1/√0.75 = 1.15 times the least.
ENOUGH_COVERAGE, JACOBIANS_JUDGED = 0.75, 3
# The weakest directions, which together hold this share of the energy, are not worth a query each.
NEGLIGIBLE_ENERGY = 0.01
MOST_DIRECTIONS, MOST_ENTRIES = 512, 2**25


class RowSpace:
    """Σ and V of the measured Jacobians, each scaled to norm 1 and all stacked. `basis` holds Vᵀ."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        self.basis, self.sigma = torch.zeros(0, size, dtype=dtype), torch.zeros(0, dtype=dtype)
        self.rank, self.coverages = 0, list[float]()

    @property
    def coverage(self) -> float:
        """The share of a new Jacobian's energy that is expected to lie in the space."""
        return sum(self.coverages[-JACOBIANS_JUDGED:]) / JACOBIANS_JUDGED

    @property
    def suffices(self) -> bool:
        return self.coverage >= ENOUGH_COVERAGE

    def directions(self, most: int) -> Directions:
        return Directions.of(self.basis[: min(self.rank, most)])

    def learn(self, jacobian: Tensor) -> None:
        if not jacobian.any():
            return
        rows = jacobian / jacobian.abs().max()
        rows = rows / rows.norm()
        self.coverages.append(float((rows @ self.basis[: self.rank].T).square().sum()))
        stacked = torch.cat([self.sigma[:, None] * self.basis, rows])
        energies, mixtures = torch.linalg.eigh((stacked @ stacked.T).double())
        energies, mixtures = energies.flip(0), mixtures.flip(1)
        most = max(min(MOST_DIRECTIONS, MOST_ENTRIES // rows.shape[1]), 1)
        # Below this, float32's rounding of the Gram matrix would spoil the rows' orthogonality.
        kept = min(int((energies > energies[0] * 1e-5).sum()), most)
        self.sigma = energies[:kept].sqrt().to(rows)
        self.basis = mixtures[:, :kept].T.to(rows) @ stacked / self.sigma[:, None]
        self.rank = min(int((energies.cumsum(0) < (1 - NEGLIGIBLE_ENERGY) * energies.sum()).sum()) + 1, kept)
