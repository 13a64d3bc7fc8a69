"""Works out, from the model, the decisions that a format-1 certificate left to heuristics."""

from collections.abc import Iterator

import torch

from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import RadiusClaim
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.lipschitz.magnitudes import ranges_on
from certgsvd.storage.format1 import radii
from certgsvd.storage.format1.document import Unconverted
from certgsvd.storage.format1.refinement import DOMAIN_WORK, released_refiner


def conversions(old: Unconverted, network: Network, device: torch.device) -> Iterator[Certificate]:
    """Certificates of the same claim in today's format, to be checked in turn until one holds."""
    claim, graph = old.document.claim, network.graph.to(device)
    if isinstance(claim, RadiusClaim):
        yield from radii.conversions(old, claim, network, graph)
    else:
        yield _with_ranges(old, graph)


def _with_ranges(old: Certificate, graph: Graph) -> Certificate:
    _, marks = ranges_on(graph, old.domain, released_refiner(graph, DOMAIN_WORK, old.document.lookback))
    refined = {"refined": marks} if marks is not None and marks.any() else {}
    return Certificate(old.document, {**old.tensors, **refined}).sealed()
