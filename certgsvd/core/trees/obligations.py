"""The one form of claim that a proof tree proves: on a region, no execution satisfies a clause.

A *clause* is a conjunction of linear inequalities, its *rows*, in the model's output y and its input x. It
describes what must not happen. A property, a range and a radius are each a set of clauses.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.crown.region import Region
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.graph import Graph
from certgsvd.core.options import Arithmetic


@dataclass(frozen=True, eq=False)
class Clauses:
    """Clause i holds where x lies in the region `regions[i]` and outputs[i]·y + inputs[i]·x ≤ limits[i].

    For C clauses of R rows, the shapes are (C,), (C, R, outputs), (C, R) and (C, R, inputs), with x and y
    flat. The numbers are exact as they stand, in float64. A shorter clause is filled up with rows 0 ≤ 0.
    """

    regions: Tensor
    outputs: Tensor
    limits: Tensor
    inputs: Tensor | None = None

    def __len__(self) -> int:
        return len(self.regions)

    def __getitem__(self, chosen: Tensor | slice) -> "Clauses":
        inputs = None if self.inputs is None else self.inputs[chosen]
        return Clauses(self.regions[chosen], self.outputs[chosen], self.limits[chosen], inputs)

    def to(self, device: torch.device) -> "Clauses":
        inputs = None if self.inputs is None else self.inputs.to(device)
        return Clauses(self.regions.to(device), self.outputs.to(device), self.limits.to(device), inputs)


@dataclass(frozen=True, eq=False)
class Obligation:
    """That no clause holds, for the real-valued graph or for an execution in the `arithmetic`.

    All tensors are on the graph's device.
    """

    graph: Graph
    region: Region
    arithmetic: Arithmetic
    clauses: Clauses

    def __post_init__(self) -> None:
        centers, clauses, rows = self.region.centers, self.clauses, self.clauses.limits.shape
        exact = centers.dtype == self.region.radii.dtype == torch.float64
        if not exact or centers.shape[1:] != self.graph.input.shape:
            raise ProofFailure("the regions do not fit this model")
        parts = [(clauses.outputs, self.graph.output.size), (clauses.limits[..., None], 1)]
        parts += [] if clauses.inputs is None else [(clauses.inputs, self.graph.input.size)]
        formed = len(rows) == 2 and all(rows) and clauses.regions.shape == rows[:1]
        if not formed or any(part.shape != (*rows, n) or part.dtype != torch.float64 for part, n in parts):
            raise ProofFailure("the clauses do not fit this model")
        if not all(part.isfinite().all() for part, _ in parts):
            raise ProofFailure("a clause holds a NaN or an infinity")
        inside = (clauses.regions >= 0) & (clauses.regions < len(self.region))
        if clauses.regions.dtype != torch.int64 or not inside.all():
            raise ProofFailure("a clause is about a region that is not there")
