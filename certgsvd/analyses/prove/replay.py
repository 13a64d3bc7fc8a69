"""Decides which of a search's candidates are counterexamples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.analyses.radius.defaults import HALF_TYPES
from certgsvd.core.claims.properties import Statement
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic
from certgsvd.frontends.properties import Property


@dataclass(frozen=True, eq=False)
class Violation:
    """An input `x` and the original model's output `y` there, which meet that `clause`.

    With `executed`, the real-valued function does not violate the property there: rounding does.
    """

    x: Tensor
    y: Tensor
    clause: int
    executed: bool


class Replay:
    """The search's `confirm`. `found` is the first counterexample.

    A counterexample violates the stated property on the original model. So does the real-valued function,
    unless the `arithmetic` covers the original's rounding. `borderline` says that some candidate was none,
    though one of those two violated the property there.
    """

    def __init__(self, network: Network, claim: Property, arithmetic: Arithmetic) -> None:
        self.network, self.claim = network, claim
        self.statement = Statement(claim.low, claim.high, claim.clauses)
        halves = {HALF_TYPES[dtype] for dtype in network.dtypes & HALF_TYPES.keys()}
        self.covers_original = arithmetic is not Arithmetic.REAL and halves <= {arithmetic}
        self.found: Violation | None = None
        self.borderline = False

    @torch.no_grad()
    def __call__(self, points: Tensor, clauses: Tensor) -> list[Tensor | None]:
        confirmed: list[Tensor | None] = [None] * len(points)
        if not len(points):
            return confirmed
        numbers = clauses.tolist()
        x = torch.stack(list(map(self.claim.nearest_input, points, numbers)))
        # Most candidates end at this test, which is batched and in floats.
        likely = [self.statement.meets(x, y, clauses) for y in self._outputs(x, clauses)]
        for row in torch.logical_or(*likely).nonzero()[:, 0].tolist():
            if violation := self._violation(x[row], numbers[row]):
                self.found, confirmed[row] = self.found or violation, violation.x
                break
        return confirmed

    def _outputs(self, x: Tensor, clauses: Tensor) -> tuple[Tensor, Tensor]:
        """Of the original, and of the real-valued function."""
        exact = self.network(self.statement.within_boxes(x, clauses))
        return self.network.original(x).to(x), exact.to(x)

    def _violation(self, x: Tensor, clause: int) -> Violation | None:
        # The input runs alone, since a runtime's rounding can depend on the batch.
        own = torch.tensor([clause])
        outputs = self._outputs(x[None], own)
        executed, exact = (
            bool(self.statement.meets(x[None], y, own)) and self.claim.violated_by(x, y) for y in outputs
        )
        if executed and (exact or self.covers_original):
            return Violation(x.clone(), outputs[0][0], clause, executed=not exact)
        self.borderline |= executed or exact
        return None
