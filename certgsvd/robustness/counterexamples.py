"""Turns a candidate point into a distance at which the class is seen to change."""

import math

import torch
from torch import Tensor

from certgsvd.graph.domain import Domain
from certgsvd.graph.evaluate import evaluate
from certgsvd.graph.network import Network
from certgsvd.rigor.rounding import norm_up, up
from certgsvd.robustness.classifier import Classifier

# How many node entries one replay holds, over all of its samples.
REPLAY_ENTRIES = 2**24


@torch.no_grad()
def confirmed(
    network: Network,
    classifier: Classifier,
    x: Tensor,
    labels: Tensor,
    points: Tensor,
    norm: float,
    domain: Domain,
) -> Tensor:
    """For each point, an upper bound on its distance to its sample if it is a counterexample, else inf.

    A counterexample lies in the fitted domain, and both the original model and the float64 graph
    give it a class other than its label.
    """
    points = points.to(x)
    distances = x.new_full((len(x),), math.inf)
    size = max(REPLAY_ENTRIES // sum(node.size for node in network.graph.nodes), 1)
    for rows in domain.contains(points).nonzero()[:, 0].split(size):
        if len(rows):
            changed = _changes_class(network, classifier, points[rows], labels[rows])
            distances[rows] = _distance_up(x[rows], points[rows], norm).where(changed, math.inf)
    return distances


def _changes_class(network: Network, classifier: Classifier, points: Tensor, labels: Tensor) -> Tensor:
    outputs = network.original(points.cpu()).to(points.device)
    logits = evaluate(classifier.graph, points)
    on_original = ~outputs.isnan().any(1) & (classifier.predict_from_outputs(outputs) != labels)
    unsquashed = Classifier(classifier.graph, squashed=False)
    return on_original & logits.isfinite().all(1) & (unsquashed.predict_from_outputs(logits) != labels)


def _distance_up(x: Tensor, points: Tensor, norm: float) -> Tensor:
    gaps = up((points - x).abs()).flatten(1)
    distances = norm_up(gaps) if norm == 2 else gaps.amax(1)
    return distances.masked_fill((points == x).flatten(1).all(1), 0)
