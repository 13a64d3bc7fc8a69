"""Output ranges in words and in rows, for a result and for a certificate alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from certgsvd.analyses.ranges.result import Ranges, gap_of
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import RangeClaim
from certgsvd.core.graph.domain import Domain
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.domains import in_words
from certgsvd.reporting.advice import LOCAL, UNRECORDED, Advice, Tried
from certgsvd.reporting.scope import ARITHMETIC_NAMES

HEADINGS = ("Output", "Proved low", "Attained low", "Attained high", "Proved high")
# From this gap, a range is more than twice as wide as the attained one.
LOOSE = 1.0


@dataclass(frozen=True, eq=False)
class RangeTable:
    """`ends` has, for each output, the numbers under `HEADINGS`."""

    domain: Domain
    arithmetic: str
    ends: Sequence[tuple[float, ...]]

    @staticmethod
    def of(ranges: Ranges) -> "RangeTable":
        columns = (ranges.low, ranges.attained_low, ranges.attained_high, ranges.high)
        ends = list(zip(*(column.tolist() for column in columns), strict=True))
        return RangeTable(ranges.domain, ranges.arithmetic, ends)

    @staticmethod
    def stored(certificate: Certificate, claim: RangeClaim) -> "RangeTable":
        low = [-math.inf if end is None else end for end in claim.low]
        high = [math.inf if end is None else end for end in claim.high]
        ends = list(zip(low, claim.attained_low, claim.attained_high, high, strict=True))
        return RangeTable(certificate.domain, claim.arithmetic, ends)

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """Bounds are rounded outwards, and attained values inwards."""
        return [
            (str(output), below(low), text_up(least), text_down(most), above(high))
            for output, (low, least, most, high) in enumerate(self.ends)
        ]

    @property
    def hull(self) -> str:
        return f"[{below(min(row[0] for row in self.ends))}, {above(max(row[3] for row in self.ends))}]"

    @property
    def scope(self) -> str:
        return f"{in_words(self.domain)}, in {ARITHMETIC_NAMES[self.arithmetic]}"

    @property
    def gap_text(self) -> str:
        return f"{text_up(1 + gap, 5)}×" if (gap := gap_of(self.ends)) < math.inf else "unknown"

    def advice(self, tried: Tried = UNRECORDED) -> Advice | None:
        if gap_of(self.ends) < LOOSE or all(least == most for _, least, most, _ in self.ends):
            return None
        problem = "These ranges may be loose: one is over twice as wide as the values that were found."
        return Advice(problem, [*tried.more_splitting, LOCAL])

    def __str__(self) -> str:
        outputs = "the output lies" if len(self.ends) == 1 else f"all {len(self.ends)} outputs lie"
        return f"On {self.scope}, {outputs} in {self.hull}."


def below(bound: float, digits: int = 6) -> str:
    return text_down(bound, digits) if math.isfinite(bound) else "−∞"


def above(bound: float, digits: int = 6) -> str:
    return text_up(bound, digits) if math.isfinite(bound) else "∞"
