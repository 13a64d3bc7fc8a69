"""A minimum-distance L2 attack that sees only outputs, guided by the row space that it learns on the way."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certgsvd.blackbox.boundary import BoundarySearch, Target
from certgsvd.blackbox.decision import Decision, require_plain_rule
from certgsvd.blackbox.differences import DOUBLINGS, Cosines, probe_length, smooth_length
from certgsvd.blackbox.estimation import require_inside
from certgsvd.blackbox.queries import BlackBox
from certgsvd.blackbox.row_space import RowSpace
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import repeatable
from certgsvd.core.rigor.rounding import norm_up, up
from certgsvd.display import Displayed
from certgsvd.domains import flat_box
from certgsvd.files import write_arrays
from certgsvd.frontends.arguments import Inputs, as_domain
from certgsvd.frontends.bare import BareModel
from certgsvd.frontends.data.streams import stacked
from certgsvd.frontends.labels import as_labels, as_positions
from certgsvd.options import ATTACK_QUERIES

LEAST_QUERIES = 50
# The probes' length is chosen at this many samples.
CALIBRATED_SAMPLES = 8
# The nearest sample of another class is looked for among this many.
MOST_OTHERS = 256


@dataclass(frozen=True, eq=False, repr=False)
class Attacks(Displayed):
    """What `certgsvd.guided_attack` returns, with one entry a sample.

    `distance` is inf where nothing was found, and 0 for a misclassified sample. In both cases
    `counterexamples` holds the sample itself. `queries` sums to all that the model was asked.
    """

    name: str
    label: Tensor
    predicted: Tensor
    new_class: Tensor
    distance: Tensor
    queries: Tensor
    counterexamples: Tensor
    budget: int
    domain: Domain
    row_space: RowSpace | None
    assumptions: tuple[str, ...]

    @property
    def attacked(self) -> Tensor:
        return self.label == self.predicted

    @property
    def found(self) -> Tensor:
        """The numbers of the samples that have a counterexample."""
        return (self.attacked & self.distance.isfinite()).nonzero()[:, 0]

    @property
    def status(self) -> list[str]:
        changed = ["falsified" if near else "unknown" for near in self.distance.isfinite().tolist()]
        return [
            word if tried else "misclassified"
            for word, tried in zip(changed, self.attacked.tolist(), strict=True)
        ]

    @property
    def success_rate(self) -> float:
        """Among the correctly classified samples, like the two figures below; NaN if there are none."""
        return float(self.distance[self.attacked].isfinite().double().mean())

    @property
    def median_distance(self) -> float:
        """A failure counts as infinitely far."""
        return float(np.median(self.distance[self.attacked].numpy())) if self.attacked.any() else math.nan

    @property
    def mean_queries(self) -> float:
        return float(self.queries[self.attacked].double().mean())

    @public
    def save_counterexamples(self, path: str | Path) -> None:
        """Write an .npz of the attacks `x`, with their samples' `index`, label `y` and `distance`."""
        found = self.found
        write_arrays(
            path,
            x=self.counterexamples[found],
            y=self.label[found],
            index=found,
            distance=self.distance[found],
        )


@public
@repeatable()
@torch.no_grad()
def guided_attack(
    function: Any,
    x: Any,
    y: Any = None,
    *,
    queries: int = ATTACK_QUERIES,
    domain: Inputs = None,
    guided: bool = True,
    task: str | None = None,
    threshold: float | None = None,
    progress: Progress = silent,
) -> Attacks:
    """For each sample, find an input of another class that is near in L2, from the function's outputs alone.

    `function` maps (batch, *shape) to scores (batch, classes), `x` is (samples, *shape), and the labels `y`
    (samples,) default to the predictions. One output means class 1 above `threshold`. A loaded model is
    queried in its own runtime.

    The attack measures the Jacobian by finite differences, and searches along it for the decision boundary.
    If `guided`, it learns which input directions move the outputs, and later measures only those. A sample
    takes at most `queries` evaluations, all in the domain, which is a box or all inputs.
    """
    (x, y), domain = stacked(x, y), as_domain(domain)
    if y is not None and isinstance(function, Network | BareModel) and function.classes:
        y = as_positions(y, function.classes)
    model = BlackBox(_original_of(function), x)
    wide = getattr(x, "dtype", None) in (torch.float64, np.float64)
    x, domain = model.samples(x), domain.fitted(model.shape)
    if domain.within is not None:
        raise InputError("the attack takes a box as its domain, not a ball")
    if queries < LEAST_QUERIES:
        raise InputError(f"--queries must be at least {LEAST_QUERIES}, not {queries}")
    require_inside(domain, x)
    outputs = model.finite(x, torch.arange(len(x)))
    decision = Decision.of(outputs, threshold)
    require_plain_rule(outputs, task, threshold)
    predicted = decision.predict(outputs)
    labels = predicted if y is None else as_labels(y, len(x), outputs.shape[1])
    # Counterexamples of float32 samples are float32, so that saving or deploying them rounds nothing.
    flat = x.flatten(1) if wide or not torch.equal(x.float().double(), x) else x.flatten(1).float()
    space = RowSpace(flat.shape[1], flat.dtype) if guided else None
    box, cosines = _box_within(domain, flat), Cosines(model.shape, flat.dtype)
    attacked = (labels == predicted).nonzero()[:, 0]
    spacing, first = probe_length(x.flatten(1)), attacked[:CALIBRATED_SAMPLES]
    if len(first):
        spacing = smooth_length(model, flat[first], outputs[first], spacing, box)
    target = Target(model, decision, box, spacing, cosines, space)

    points, classes, spent = flat.clone(), predicted.clone(), torch.ones_like(predicted)
    spent[first] += DOUBLINGS
    for sample in attacked.tolist():
        progress("attacking", sample / len(x))
        before = model.queries
        other = _nearest(flat[(predicted != predicted[sample]).nonzero()[:MOST_OTHERS, 0]], flat[sample])
        if found := BoundarySearch(target, flat[sample], outputs[sample], queries - int(spent[sample])).run(
            other
        ):
            points[sample], classes[sample] = found
        spent[sample] += model.queries - before
    distance = norm_up(up((points.double() - x.flatten(1)).abs())).where(classes != labels, math.inf)
    distance[labels != predicted] = 0
    findings = labels, predicted, classes, distance, spent, points.view(x.shape)
    return Attacks(model.name, *findings, queries, domain, space, model.assumptions)


def _nearest(others: Tensor, point: Tensor) -> Tensor | None:
    return others[(others - point).norm(dim=1).argmin()] if len(others) else None


def _original_of(function: Any) -> Any:
    """For a network, the model that it was imported from."""
    if not isinstance(function, Network):
        return function
    return BareModel(function.original, function.name, function.input_shape, function.graph.assumptions)


def _box_within(domain: Domain, flat: Tensor) -> tuple[Tensor, Tensor]:
    """The box in the samples' dtype, rounded inward."""
    low, high = flat_box(domain, flat.shape[1])
    near_low, near_high = low.to(flat), high.to(flat)
    return (
        near_low.where(near_low >= low, near_low.nextafter(near_high)),
        near_high.where(near_high <= high, near_high.nextafter(near_low)),
    )
