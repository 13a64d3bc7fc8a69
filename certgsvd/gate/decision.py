"""What is found about one requirement."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from certgsvd.analyses.gsvd.result import GSVD
from certgsvd.analyses.jacobians.result import Jacobian
from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.analyses.prove.result import Answer
from certgsvd.analyses.radius.result import Radii
from certgsvd.analyses.ranges.result import Ranges
from certgsvd.options import Effort, Verdict
from certgsvd.reporting import failures

# A bracket whose ends are within this ratio leaves more effort nothing to gain.
TIGHT = 1.01


@dataclass(frozen=True, eq=False)
class Decision:
    """The quantity lies between `lower` and `upper`. `effort` is the last one that was tried.

    `finding` gives the figures, and `scope` what they are about. Constants and radii have a quantity, as σ
    does, and `advice` on training. `remedy` says what to do about a failure.
    """

    verdict: Verdict
    finding: str
    scope: str
    lower: float | None
    upper: float | None
    limit: float | None
    effort: Effort
    evidence: LipschitzBound | Radii | Answer | Ranges | Jacobian | GSVD
    advice: Callable[[failures.Subject], str] | None = None
    remedy: str = ""

    @property
    def message(self) -> str:
        return " ".join(filter(None, (self.finding, self.scope, self.remedy)))


def as_written(number: float) -> Decimal:
    """The decimal that a user wrote, and not the float nearest to it."""
    return Decimal(repr(number))
