"""Takes off the normalisation that a model was published with, for a certificate made without it."""

from dataclasses import replace

from torch import Tensor

from certgsvd.core.certificate.schema import Subject
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.ops import Reshape
from certgsvd.frontends.layers import normalizing_constants

NORMALIZATION = 2
WITHOUT_DEFAULT = "It is in normalised units, not pixels: it is about the model with --mean 0 --std 1."


def as_certified(network: Network, subject: Subject, format_1: bool) -> Network:
    """The network that a certificate with this subject is about, if it is about this model.

    One with no mean or std is about the model without an idle normalisation. Format 1 knew no default
    normalisation, so it is about the model without that too.
    """
    idle = (set(network.mean or ()), set(network.std or ())) == ({0}, {1})
    if subject.mean or subject.std or not (idle or (format_1 and network.default_normalization)):
        return network
    center, divisor = normalizing_constants(network.mean, network.std, network.input_shape)

    def original(x: Tensor) -> Tensor:
        return network.original(x.cpu().reshape(len(x), *network.input_shape) * divisor + center)

    graph = _without_normalization(network.graph)
    return replace(network, graph=graph, original=original, mean=None, std=None, default_normalization=False)


def _without_normalization(graph: Graph) -> Graph:
    """A normalised graph starts with the input, its reshape to a batch of one, and the normalisation."""
    nodes = list(graph.nodes)
    for index in graph.consumers[NORMALIZATION]:
        # The front ends merge two reshapes in a row.
        source = nodes[0 if isinstance(nodes[index].op, Reshape) else 1]
        read = [source if i == NORMALIZATION else nodes[i] for i in nodes[index].inputs]
        nodes[index] = replace(
            nodes[index],
            inputs=tuple(node.index for node in read),
            input_shapes=tuple(node.shape for node in read),
        )
    return replace(graph, nodes=tuple(nodes)).up_to(graph.output.index)
