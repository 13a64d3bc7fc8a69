"""The ranges of a graph's nodes on a whole domain."""

from dataclasses import dataclass, replace

from torch import Tensor

from certgsvd.core.crown.propagation import Problem, node_ranges
from certgsvd.core.crown.refinement import Refiner
from certgsvd.core.crown.region import Region
from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph import poles
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph
from certgsvd.core.lipschitz.magnitudes import ranges_on
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.options import Arithmetic
from certgsvd.search.crown import refining
from certgsvd.search.crown.recording import Recording

# The multiply-adds that may be spent on narrowing them.
DOMAIN_WORK = 5e10


@dataclass(frozen=True)
class Refined:
    """The decisions behind some ranges."""

    marks: Tensor
    lookback: int | None

    def added_to(self, evidence: Evidence) -> Evidence:
        if not self.marks.any():
            return evidence
        return replace(evidence, refined=self.marks, lookback=self.lookback)


def find_ranges(graph: Graph, domain: Domain, refiner: Refiner | None = None) -> tuple[Ranges, Refined]:
    recording = Recording(graph, refiner or refining.within_budget(graph, DOMAIN_WORK))
    ranges = ranges_on(graph, domain, recording.refiner)
    return ranges, Refined(recording.marks, recording.refiner.lookback)


def refuse_poles(graph: Graph, region: Region, arithmetic: Arithmetic) -> None:
    """Name the layer whose range may reach a pole in a region. No proof would pass there."""
    if not any(map(poles.is_local, graph.nodes)):
        return
    for own in dict.fromkeys((Arithmetic.REAL, arithmetic)):
        ranges = node_ranges(Problem(graph, region, own), refining.within_budget(graph))
        try:
            poles.require_covered(graph, ranges)
        except UnsupportedModel as error:
            if own is Arithmetic.REAL:
                raise
            problem = f"{error.args[1]}. The cause is rounding in {own}, which --arithmetic real leaves out"
            raise UnsupportedModel(error.layer, problem) from None
