"""Small networks for tests, and oracles that know nothing of how bounds are proved."""

import itertools

import torch

from certgsvd.core.graph.activations import CURVES, LOCAL
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.network import Network
from certgsvd.core.radii.classifier import Classifier
from certgsvd.frontends.builder import Builder
from certgsvd.search.radii.outputs import usual_rule

# The curves that are Lipschitz on the whole line.
GLOBAL_CURVES = [kind for kind in CURVES if kind not in LOCAL]


def build(shape, body):
    """The network that `body(builder, input)` describes."""
    builder = Builder(tuple(shape))
    builder.layer = "layer"
    graph = builder.finish(body(builder, builder.input))
    return Network(graph, lambda x: evaluate(graph, x.double()), "test")


def curves_of(network):
    return {getattr(node.op, "kind", None) for node in network.graph.nodes}


def classifier_of(graph, arithmetic="float32"):
    return Classifier.of(graph, usual_rule(graph), arithmetic)


def mlp(weights, biases=None, kind="relu"):
    def body(builder, x):
        for depth, weight in enumerate(weights):
            builder.layer = f"fc{depth}"
            x = builder.activation(x, kind) if depth else x
            x = builder.dense(x, torch.as_tensor(weight), None if biases is None else biases[depth])
        return x

    return build((len(weights[0][0]),), body)


def random_layers(*widths):
    """Weights and biases for `mlp`."""
    pairs = list(itertools.pairwise(widths))
    weights = [torch.randn(n, m, dtype=torch.float64) / m**0.5 for m, n in pairs]
    return weights, [torch.randn(n, dtype=torch.float64) / 4 for _, n in pairs]


def jacobian(function, x):
    """The dense Jacobian at one sample."""
    return torch.autograd.functional.jacobian(lambda point: function(point[None]).flatten(), x).flatten(1)


def steepest_jacobian(network, count=20, scale=1.0):
    points = scale * torch.randn(count, *network.input_shape, dtype=torch.float64)
    return max(float(torch.linalg.matrix_norm(jacobian(network, x), 2)) for x in points)
