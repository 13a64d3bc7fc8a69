"""Claims in the coarser arithmetics, and radii by other rules, against runs of the torch module."""

import contextlib
import copy
import math
from fractions import Fraction
from functools import partial

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import certgsvd
from certgsvd.core.certificate.schema import DecisionRule
from certgsvd.core.crown.region import Region
from certgsvd.core.radii.classifier import Classifier
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import CROWN
from tests.campaign import exact
from tests.crown.passes import node_ranges
from tests.radii.single_routes import best_radii

CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
PRODUCTS = (F.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.bmm, *CONVOLUTIONS)


class TF32(TorchFunctionMode):
    """Truncates both factors of each product to 11 bits."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in PRODUCTS:
            cut = [(factor.view(torch.int32) & -(2**13)).view(torch.float32) for factor in args[:2]]
            args = (*cut, *args[2:])
        return function(*args, **(kwargs or {}))


def _run(module, x, arithmetic):
    if arithmetic == "tf32":
        with TF32():
            return module(x.float())
    dtype = getattr(torch, arithmetic)
    return copy.deepcopy(module).to(dtype)(x.to(dtype))


@torch.no_grad()
def coarse_ranges(s):
    case, arithmetic = s.case, s.case.pick("tf32", "float16", "bfloat16")
    x = case.points(4).float().double().view(-1, *case.spec.shape)
    try:
        outputs = _run(case.spec.module, x, arithmetic).reshape(len(x), -1)
    except (RuntimeError, NotImplementedError):
        return []  # torch has no such kernel, or the module holds constants in float32
    with contextlib.suppress(certgsvd.UnsupportedModel):
        ranges = node_ranges(s.graph, Region(x, x.new_zeros(len(x)), math.inf), arithmetic=arithmetic, work=0)
        low, high = (end.reshape(len(x), -1) for end in ranges[s.graph.output.index])
        inside = ((low <= outputs) | low.isinf()) & ((outputs <= high) | high.isinf())
        case.expect("output range", f"{arithmetic} in torch", inside.all)
    return []


@torch.no_grad()
def several_labels(s):
    """The threshold lies beside one of the outputs, so that a label changes near the sample."""
    case, norm = s.case, s.case.pick(2, math.inf)
    points = case.points(2).float().double()
    outputs = case.spec.estimate(points)
    threshold = float(outputs[0, 0] + (outputs[1, 0] - outputs[0, 0]) * 10 ** case.rng.uniform(-4, 0))
    if not math.isfinite(threshold):
        return []

    def keeps(label, output):
        return (output > threshold) == label

    rule = DecisionRule(task="multilabel", threshold=threshold)
    return _hold_radius(s, "radius of several labels", rule, norm, points, keeps)


@torch.no_grad()
def regression(s):
    """The tolerance is a share of how far the outputs move between two points."""
    case, norm = s.case, s.case.pick(2, math.inf)
    points = case.points(2).float().double()
    tolerance = float(case.spec.estimate(points).diff(dim=0).abs().max() * 10 ** case.rng.uniform(-4, 0))
    if not 0 < tolerance < math.inf:
        return []

    def keeps(label, output):
        return Fraction(label) - Fraction(tolerance) <= output <= Fraction(label) + Fraction(tolerance)

    rule = DecisionRule(task="regression", threshold=None, tolerance=tolerance)
    return _hold_radius(s, "radius of a regression", rule, norm, points, keeps)


def _hold_radius(s, name, rule, norm, points, keeps):
    """From the first point towards the second, `keeps(label, output)` holds for each output."""
    case, classifier = s.case, Classifier.of(s.graph, rule, "float32")
    x, gap = points[:1].view(1, *case.spec.shape), points[1] - points[0]
    labels, query = classifier.predict(x), Query(classifier, norm, certgsvd.Domain(), None)
    if not (radius := float(best_radii(query, CROWN, x, labels, gap.norm(norm), 6))):
        return []
    edge = points[0] + gap * (radius * (1 - 1e-9) / gap.norm(norm))
    edge = edge if (edge - points[0]).norm(norm) <= radius * (1 - 1e-12) else points[0]

    def all_kept(outputs):
        return all(keeps(*pair) for pair in zip(labels[0].tolist(), outputs(), strict=True))

    exactly = partial(case.spec.exactly, exact.fractions(edge))
    case.expect(name, "exact value at the ball's edge", partial(all_kept, exactly))
    for runtime in s.runtimes:
        executed = partial(all_kept, lambda r=runtime: case.spec.in_float32(r, x)[0].tolist())
        case.expect(name, f"float32 in {runtime}", executed)
    return []
