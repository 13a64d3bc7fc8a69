"""Runs one route with no help from the others."""

import torch

from certgsvd.core.graph.domain import EVERYWHERE
from certgsvd.core.options import silent
from certgsvd.core.radii.anchored import Anchored
from certgsvd.core.radii.routes import ANCHORED, CONSTANTS, CROWN, OPTIMISED, Probe, proved_radii
from certgsvd.core.radii.setting import Constants, Setting
from certgsvd.options import Effort, Method
from certgsvd.search.crown.slopes import optimise_slopes
from certgsvd.search.ellipsoids.methods import upper_bound
from tests.nets import classifier_of


def setting_of(network, norm, arithmetic="float32", domain=EVERYWHERE, method=Method.BLOCKS):
    classifier = classifier_of(network.graph, arithmetic)
    constants = Constants.of(
        classifier.graph,
        lambda units: upper_bound(classifier.graph, units, {}, method, Effort.FAST, 0, silent)[0],
    )
    return Setting(classifier, norm, domain.fitted(network.input_shape), constants)


def probes_at(setting, route, x, labels, radii):
    """A probe of that route for each sample."""
    parameters = [{} for _ in x]
    if route == OPTIMISED:
        task = setting.graph, setting.region(x, radii), setting.classifier.margins(labels)
        slopes = optimise_slopes(*task, arithmetic=setting.arithmetic, steps=3, balls=setting.balls)
        parameters = [{key: value[row] for key, value in slopes.items()} for row in range(len(x))]
    if route == ANCHORED:
        parameters = [_multipliers(setting, *case) for case in zip(x, labels, radii.tolist(), strict=True)]
    return [Probe(route, radius, own) for radius, own in zip(radii.tolist(), parameters, strict=True)]


def _multipliers(setting, x, label, radius):
    """Multipliers with no search: a multiple of the trace is always accepted."""
    problem, used = Anchored(setting, x, radius), {}

    def propose(sector):
        trace = float(problem.reaches[sector.key].square().sum()) + 1e-12
        used[sector.key] = (1.5 * trace * sector.radius.clamp(min=2.0**-40).expand(sector.groups)).float()
        return [used[sector.key]]

    problem.radii(setting.classifier.margins(label[None])[0], propose)
    return used


def proved_at(setting, route, x, labels, radii):
    return proved_radii(setting, x, labels, [[p] for p in probes_at(setting, route, x, labels, radii)])


def best_radii(setting, route, x, labels, ceiling, steps=8):
    """The route's best radii below the ceiling, by bisection."""
    low, high = x.new_zeros(len(x)), torch.as_tensor(ceiling, dtype=torch.float64).expand(len(x))
    if route == CONSTANTS:
        return proved_at(setting, route, x, labels, high)
    if route == OPTIMISED:
        # Searching for slopes is slow, so they are tried at three radii only.
        plain = best_radii(setting, CROWN, x, labels, high, steps)
        tried = torch.cat([0.9 * plain, plain, 1.1 * plain])
        return proved_at(setting, route, torch.cat([x] * 3), labels.repeat(3), tried).view(3, -1).amax(0)
    for _ in range(steps):
        middle = (low + high) / 2
        proved = proved_at(setting, route, x, labels, middle)
        low, high = low.maximum(proved), torch.where(proved >= middle, high, middle)
    return low
