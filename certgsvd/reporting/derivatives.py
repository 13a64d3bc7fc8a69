"""Brackets on partial derivatives in words and in rows, for a result and for a certificate alike."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from certgsvd.analyses.jacobians.result import Jacobian
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.claims.jacobians import stored_ends
from certgsvd.core.graph.domain import Domain
from certgsvd.domains import in_words
from certgsvd.reporting.advice import LOCAL, UNRECORDED, Advice, Tried
from certgsvd.reporting.ranges import above, below

HEADINGS = ("Derivative", "Monotone", "Proved low", "Attained low", "Attained high", "Proved high")
# A bound that lies this many times its output's steepest slope past the attained one is loose.
LOOSE = 1.0


@dataclass(frozen=True, eq=False)
class DerivativeTable:
    """`bounds` and `attained` are ends (2, outputs, free inputs), as in `core.claims.jacobians`."""

    domain: Domain
    bounds: Tensor
    attained: Tensor

    @staticmethod
    def of(found: Jacobian) -> "DerivativeTable":
        return DerivativeTable(found.domain, found.ends["bounds"], found.ends["attained"])

    @staticmethod
    def stored(certificate: Certificate) -> "DerivativeTable":
        ends = stored_ends(certificate)
        return DerivativeTable(certificate.domain, ends["bounds"], ends["attained"])

    @property
    def inputs(self) -> list[int]:
        """The flat indices of the free inputs."""
        free = self.domain.free
        return list(range(self.bounds.shape[2])) if free is None else free.flatten().nonzero()[:, 0].tolist()

    @cached_property
    def reached(self) -> Tensor:
        """The attained ends, within the bounds. On a narrow domain, rounding can put them far outside."""
        return self.attained.maximum(-self.bounds.flip(0)).where(self.attained > -math.inf, self.attained)

    @property
    def count(self) -> int:
        return self.bounds[0].numel()

    @property
    def signed(self) -> int:
        """How many derivatives are proved never to change sign."""
        return int((self.bounds <= 0).any(0).sum())

    def row(self, output: int, column: int, digits: int = 6) -> tuple[str, ...]:
        """Bounds are rounded outwards. Attained slopes go to the nearest, since the two are often equal."""
        (high, low), (most, least) = (
            ends[:, output, column].tolist() for ends in (self.bounds, self.reached)
        )
        signs = {"constant": max(high, low) <= 0, "increasing": low <= 0, "decreasing": high <= 0}
        sign = next(filter(signs.get, signs), "no" if min(most, least) > 0 else "unknown")
        seen = (
            f"{value + 0.0:.{digits}g}" if math.isfinite(value) else "none found" for value in (-least, most)
        )
        return f"∂y{output}/∂x{self.inputs[column]}", sign, below(-low, digits), *seen, above(high, digits)

    def rows(self, most: int, digits: int = 6) -> list[tuple[str, ...]]:
        return [
            self.row(*divmod(place, self.bounds.shape[2]), digits) for place in range(min(most, self.count))
        ]

    def worst(self, wanted: Tensor) -> str:
        """Of the `wanted` ends, which must not exceed 0, the derivative that comes off worst."""
        excess = self.attained if (self.attained[wanted] > 0).any() else self.bounds
        place = excess.masked_fill(~wanted, -math.inf).amax(0).argmax()
        name, _, lowest, _, _, highest = self.row(*divmod(int(place), excess.shape[2]))
        most, least = self.reached.flatten(1)[:, place].tolist()
        return (
            f"The worst derivative, {name}, is proved within [{lowest}, {highest}]. Its least value is at "
            f"most {above(0.0 - least)}, and its greatest at least {below(most)}."
        )

    @property
    def hull(self) -> str:
        return f"[{below(-float(self.bounds[1].max()))}, {above(float(self.bounds[0].max()))}]"

    @property
    def gap(self) -> float:
        """The furthest that a bound lies past its attained slope, over the steepest slope of its output."""
        scales = self.reached.relu().amax((0, 2), keepdim=True)
        constant = (self.bounds <= 0).all(0)
        return float(
            ((self.bounds - self.reached) / scales).masked_fill(constant, 0).nan_to_num(0, math.inf).max()
        )

    @property
    def gap_text(self) -> str:
        return f"{above(100 * self.gap, 2 if self.gap < 0.99 else 4)}%" if self.gap < math.inf else "unknown"

    def advice(self, tried: Tried = UNRECORDED) -> Advice | None:
        if self.gap < LOOSE:
            return None
        problem = "These bounds may be loose: one is far from every slope that was found."
        return Advice(problem, [*tried.more_splitting, LOCAL])

    def __str__(self) -> str:
        which = "the derivative lies" if self.count == 1 else f"all {self.count:,} partial derivatives lie"
        return (
            f"On {in_words(self.domain)}, in exact arithmetic, {which} in {self.hull}. "
            f"{self.signed:,} of {self.count:,} cannot change sign."
        )
