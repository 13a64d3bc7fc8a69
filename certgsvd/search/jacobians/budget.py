"""When splitting ends: out of work or time, or once its progress so far promises too little."""

import math
import time
from dataclasses import dataclass, field
from enum import Enum, auto

from certgsvd.options import Effort
from certgsvd.search.trees.run import Limits

WORK = {Effort.FAST: 0.0, Effort.BALANCED: 1.5e11, Effort.THOROUGH: 2.4e12}
# The check of a tree takes a little less than its search, which therefore gets this share of the time.
SEARCH_SHARE = 0.55
# Progress is first judged after this share of the work, and again whenever the work has doubled.
FIRST_SHARE = 1 / 64
# It may become this many times quicker, and must promise to close this share of the bracket's logarithm.
OPTIMISM, WORTHWHILE = 3, 0.2


class Ending(Enum):
    REACHED = auto()
    STUCK = auto()
    SLOW = auto()
    WORK = auto()
    TIME = auto()
    UNAFFORDABLE = auto()


def shortfall(ending: Ending, effort: Effort) -> str:
    """Why a search did not reach its goal, and what would help."""
    more = "--effort thorough, " * (effort is not Effort.THOROUGH)
    reasons = {
        Ending.STUCK: "no piece that matters can be split further",
        Ending.SLOW: f"splitting gained too slowly; {more}--timeout SECONDS or a smaller domain would help",
        Ending.WORK: f"the effort's work ran out; {more}--timeout SECONDS or a smaller domain would help",
        Ending.TIME: "the time ran out; a longer --timeout or a smaller domain would help",
        Ending.UNAFFORDABLE: "the domain was not split, since this effort cannot do so for this model",
    }
    return f"The bracket is wider than was asked: {reasons[ending]}."


@dataclass
class Budget:
    """With a `deadline`, work does not count. Unless `patient`, slow progress ends the search too."""

    effort: Effort
    deadline: float | None
    patient: bool
    _seen: list[tuple[float, float]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._started = time.monotonic()
        timed = self.deadline and self._started + SEARCH_SHARE * (self.deadline - self._started)
        self.limits = Limits(deadline=timed) if timed else Limits(work=WORK[self.effort])

    def share(self, work: float) -> float:
        """Of the work or the time, what is spent."""
        if self.deadline is None:
            return min(work / self.limits.work, 1.0) if self.limits.work else 1.0
        now, end = time.monotonic(), self.limits.deadline
        return (now - self._started) / (end - self._started) if now < end else 1.0

    def ending(self, work: float, width: float, known: float = math.inf) -> Ending | None:
        """`width` is the logarithm of the search's bracket, and `known` that of one found otherwise."""
        share = self.share(work)
        if share >= 1:
            return Ending.WORK if self.deadline is None else Ending.TIME
        if not self._seen:
            self._seen.append((FIRST_SHARE / 2, width))
        if self.patient or self.deadline or share < 2 * self._seen[-1][0]:
            return None
        self._seen.append((share, width))
        before, wider = self._seen[-3:][0]
        hope = width - OPTIMISM * (wider - width) * math.log(1 / share) / math.log(share / before)
        return None if hope < (1 - WORTHWHILE) * min(width, known) else Ending.SLOW
