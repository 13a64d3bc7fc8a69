"""Runs the chosen method of bounding a Lipschitz constant."""

from collections.abc import Sequence

from certgsvd.core.ellipsoids.check import Evidence, Proof, conclude
from certgsvd.core.graph.graph import Graph
from certgsvd.core.lipschitz.blocks import Unit
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.options import Progress
from certgsvd.options import Effort, Method
from certgsvd.search.ellipsoids.prover import prove


def upper_bound(
    graph: Graph,
    units: Sequence[Unit],
    ranges: Ranges,
    method: Method,
    effort: Effort,
    seed: int,
    progress: Progress,
) -> tuple[Proof, list[str]]:
    """The method's proof, and notes on where it fell back on a weaker one."""
    if method is Method.BLOCKS:
        return conclude(graph, units, {}, Evidence()), []
    if method is Method.SDP:
        from certgsvd.search.ellipsoids.sdp import prove_by_sdp

        return prove_by_sdp(graph, units, ranges, progress)
    return prove(graph, units, ranges, effort, seed, progress)
