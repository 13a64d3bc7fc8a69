"""The matrices and the precision that format 1 left to the verifier to choose."""

from torch import Tensor

from certgsvd.core.certificate.file import Certificate
from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph
from certgsvd.core.lipschitz.blocks import Unit, unit_nodes
from certgsvd.core.lipschitz.output import gain_matrices, matrices_used
from certgsvd.core.rigor.scalar import ONE
from certgsvd.core.rigor.wide import MOST_DIGITS
from certgsvd.core.verifier import evidence_of
from certgsvd.search.ellipsoids.matrices import matrices_within
from certgsvd.search.witness.digits import proved_witness

# Release 0.2.0's limits. Its certificates rest on them, so they never change.
LIMITS = {"most_side": 1024, "most_entries": 2**22, "most_readout": 2**23}


def released_evidence(old: Certificate, graph: Graph, gains: bool = False) -> Evidence:
    """The stored ellipsoids, with the matrices that release 0.2.0 wrote out for them, or for `gains`."""
    evidence, offered = evidence_of(old), matrices_within(graph, **LIMITS)
    units = [Unit(nodes, ONE, matrices=offered) for nodes in unit_nodes(graph)]
    ends_in_a_section = any(section.stop == graph.output.index for section in evidence.sections)
    used = gain_matrices(units) if gains else matrices_used(units, [] if ends_in_a_section else units[-1:])
    return Evidence(evidence.sections, evidence.multipliers, matrices=used)


def digits_of(graph: Graph, domain: Domain, pair: Tensor, slope: float) -> int:
    """A precision that proves the pair's slope, if any does."""
    found = proved_witness(graph, domain, pair[0], pair[1], enough=slope)
    return found.digits if found.slope >= slope else MOST_DIGITS
