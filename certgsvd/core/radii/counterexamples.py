"""Turns a candidate point into a distance at which the class is seen to change."""

import math

from torch import Tensor

from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.radii.classifier import Classifier
from certgsvd.core.rigor.rounding import norm_up, up

# How many node entries one replay holds, over all of its samples.
REPLAY_ENTRIES = 2**24


def distances_to(
    classifier: Classifier, x: Tensor, labels: Tensor, points: Tensor, norm: float, domain: Domain
) -> Tensor:
    """For each point, an upper bound on its distance to its sample if it is a counterexample, else inf."""
    points = points.to(x)
    distances = x.new_full((len(x),), math.inf)
    for rows in replay_batches(classifier, domain.contains(points)):
        logits = evaluate(classifier.graph, points[rows])
        changed = logits.isfinite().all(1) & ~classifier.keeps(logits, labels[rows])
        distances[rows] = _distance_up(x[rows], points[rows], norm).where(changed, math.inf)
    return distances


def replay_batches(classifier: Classifier, wanted: Tensor) -> list[Tensor]:
    size = max(REPLAY_ENTRIES // sum(node.size for node in classifier.graph.nodes), 1)
    return [rows for rows in wanted.nonzero()[:, 0].split(size) if len(rows)]


def _distance_up(x: Tensor, points: Tensor, norm: float) -> Tensor:
    gaps = up((points - x).abs()).flatten(1)
    distances = norm_up(gaps) if norm == 2 else gaps.amax(1)
    return distances.masked_fill((points == x).flatten(1).all(1), 0)
