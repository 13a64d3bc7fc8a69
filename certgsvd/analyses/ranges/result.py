"""What `certgsvd.output_range` returns."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.calls import public
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import RangeClaim
from certgsvd.core.claims.ranges import LIMITS
from certgsvd.core.claims.trees import tree_tensors
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic
from certgsvd.core.trees.check import Tree, leaf_count
from certgsvd.display import Displayed
from certgsvd.options import Verdict
from certgsvd.storage.certificates import Certifiable
from certgsvd.storage.contents import narrowest, new_certificate


@dataclass(frozen=True, eq=False, repr=False)
class Ranges(Displayed, Certifiable):
    """On the domain, low ≤ f(x) ≤ high, for the real-valued function and for execution in `arithmetic`.

    Each of the four ends is (outputs,), and a bound is infinite where none is proved. In float64, output j is
    `attained_low[j]` at the input `lowest_at[j]`, and `attained_high[j]` at `highest_at[j]`.
    `trees` are the proofs, each with the limits that it is about.
    """

    network: Network
    domain: Domain
    arithmetic: Arithmetic
    low: Tensor
    high: Tensor
    attained_low: Tensor
    attained_high: Tensor
    lowest_at: Sequence[Tensor]
    highest_at: Sequence[Tensor]
    trees: Sequence[tuple[Tree, Tensor]]
    notes: tuple[str, ...] = ()

    @property
    def gap(self) -> float:
        """The least G for which each proved range is at most 1 + G times as wide as the attained one."""
        return gap_of(torch.stack([self.low, self.attained_low, self.attained_high, self.high], 1).tolist())

    @property
    def leaves(self) -> int:
        return sum(leaf_count(tree) for tree, _ in self.trees)

    @public
    def verdict(self, low: Any = -math.inf, high: Any = math.inf) -> Verdict:
        """Whether the outputs stay within those limits, which are numbers or have one for each output."""
        low, high = checked_limits(low, high, len(self.low))
        if (self.low >= low).all() and (self.high <= high).all():
            return "proved"
        return "refuted" if ((self.attained_low < low) | (self.attained_high > high)).any() else "not proved"

    def certificate(self) -> Certificate:
        points = list({id(point): point for point in (*self.lowest_at, *self.highest_at)}.values())
        low, high = ([v if math.isfinite(v) else None for v in end.tolist()] for end in (self.low, self.high))
        claim = RangeClaim(
            arithmetic=self.arithmetic.value,
            low=low,
            high=high,
            attained_low=self.attained_low.tolist(),
            attained_high=self.attained_high.tolist(),
            points=len(points),
        )
        tensors = {"points": narrowest(torch.stack(points))} | tree_tensors(
            {**tree, LIMITS: limits} for tree, limits in self.trees
        )
        return new_certificate(self.network, self.domain, claim, tensors, notes=self.notes)


def gap_of(outputs: Iterable[Sequence[float]]) -> float:
    """From each output's four ends in order. It is over those seen to vary, and infinite if none is."""
    ratios = ((high - low) / (most - least) for low, least, most, high in outputs if most > least)
    return max(ratios, default=math.inf) - 1


def checked_limits(low: Any, high: Any, outputs: int) -> tuple[Tensor, Tensor]:
    """A lower and an upper limit for each output."""
    try:
        low, high = (torch.as_tensor(end, dtype=torch.float64).cpu().expand(outputs) for end in (low, high))
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"a limit must be a number, or {outputs} numbers: one for each output") from None
    if not ((low <= high) & (low < math.inf) & (high > -math.inf)).all():
        raise InputError("each lower limit must be a number at or below its upper limit")
    if not (low.isfinite() | high.isfinite()).any():
        raise InputError("no limit is finite, so every model would pass; give one")
    return low, high
