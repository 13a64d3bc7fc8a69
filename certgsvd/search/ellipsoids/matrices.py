"""Chooses which chains of linear nodes block rules write out as one matrix."""

import math

from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.ops import Conv, ConvTranspose, Reshape
from certgsvd.core.lipschitz.blocks import Matrices, Unit, bound_units, is_chain, unit_nodes
from certgsvd.core.lipschitz.chains import Chain, matrix_entries
from certgsvd.core.lipschitz.pins import entry_of
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.options import Progress, silent

# A norm comes from the matrix if its shorter side, and the entries that it takes, fit these.
MATRIX_SIDE = 1024
MATRIX_ENTRIES = 2**22
# A read-out goes back for as long as it takes at most so many entries.
READOUT_ENTRIES = 2**23


def block_bounds(graph: Graph, ranges: Ranges, progress: Progress = silent) -> list[Unit]:
    """Every unit with its proved bound, from all the matrices that are affordable."""
    return bound_units(graph, ranges, affordable_matrices(graph), progress)


def affordable_matrices(graph: Graph) -> Matrices:
    return matrices_within(graph, MATRIX_SIDE, MATRIX_ENTRIES, READOUT_ENTRIES)


def matrices_within(graph: Graph, most_side: int, most_entries: int, most_readout: int) -> Matrices:
    """Every matrix that helps and fits those limits. A proof keeps the ones that it uses."""
    norms, readouts = set(), set()
    for nodes in (nodes for nodes in unit_nodes(graph) if all(map(is_chain, nodes))):
        chain = entry_of(graph, nodes[0]) + nodes
        start = 0 if len(chain) > len(nodes) and matrix_entries(chain) <= most_readout else len(chain)
        while start and matrix_entries(chain[start - 1 :]) <= most_readout:
            start -= 1
        readouts |= {node.index for node in chain[start:][:1]}
        for part in (chain, chain[:start]):
            fits = _gains_from_matrix(part) and matrix_entries(part) <= most_entries
            if fits and min(math.prod(part[0].input_shapes[0]), part[-1].size) <= most_side:
                norms.add(part[-1].index)
    return Matrices(frozenset(norms), frozenset(readouts))


def _gains_from_matrix(chain: Chain) -> bool:
    """Whether the product of the nodes' norms may be loose."""
    working = [node for node in chain if not isinstance(node.op, Reshape)]
    return len(working) > 1 or any(isinstance(node.op, Conv | ConvTranspose) for node in working)
