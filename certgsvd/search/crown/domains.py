"""The ranges of a graph's nodes on a whole domain."""

from dataclasses import dataclass, replace

from torch import Tensor

from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph
from certgsvd.core.lipschitz.magnitudes import ranges_on
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.search.crown import refining

# The multiply-adds that may be spent on narrowing them.
DOMAIN_WORK = 5e10


@dataclass(frozen=True)
class Refined:
    """The decisions behind some ranges."""

    marks: Tensor | None
    lookback: int | None

    def added_to(self, evidence: Evidence) -> Evidence:
        if self.marks is None or not self.marks.any():
            return evidence
        return replace(evidence, refined=self.marks, lookback=self.lookback)


def find_ranges(graph: Graph, domain: Domain) -> tuple[Ranges, Refined]:
    refiner = refining.within_budget(graph, DOMAIN_WORK)
    ranges, marks = ranges_on(graph, domain, refiner)
    return ranges, Refined(marks, refiner.lookback)
