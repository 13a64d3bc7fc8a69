"""Asks certgsvd for its claims about one seed's model, and hands them to the oracles."""

import contextlib
import math
import time
import traceback
from fractions import Fraction

import torch

import certgsvd
from certgsvd.bounds.analysis import upper_bound
from certgsvd.bounds.blocks import bound_units, compose
from certgsvd.bounds.ellipsoids.check import Evidence, conclude
from certgsvd.bounds.ellipsoids.costs import check_cost
from certgsvd.bounds.ellipsoids.relaxation import Section, relax
from certgsvd.bounds.magnitudes import ranges_on
from certgsvd.bounds.rules import feeds_max_pool
from certgsvd.errors import ProofFailure
from certgsvd.graph.enclose import enclose
from certgsvd.lirpa.propagation import margin_bounds
from certgsvd.lirpa.region import Region
from certgsvd.options import Effort, Method, silent
from certgsvd.rigor.ball import Ball
from certgsvd.robustness.routes import ANCHORED, CONSTANTS, CROWN, OPTIMISED
from tests.bounds.ellipsoid_helpers import searched
from tests.campaign import exact, radii, slopes
from tests.campaign.case import Case
from tests.robustness.single_routes import best_radii, setting_of

MOST_GSVD_OUTPUTS = 12


def run(seed, tally, folder, everything=False):
    """Every model goes through ONNX and gets its upper bounds; each part in PARTS gets its share of seeds."""
    case = Case.drawn(seed, tally)
    tally.counts["family", case.spec.family] += 1
    drawn = dict(zip(PARTS, case.rng.random(len(PARTS)), strict=True))
    with _watched(case, "onnx"):
        path = folder / "model.onnx"
        path.write_bytes(case.spec.onnx)
        subject = Subject(case, certgsvd.load(path), "onnxruntime", folder)
        subject.claims += _upper_bounds(subject)
        for part, (share, fits, claims) in PARTS.items():
            if fits(subject) and (everything or drawn[part] < share):
                with _watched(case, part):
                    subject.claims += claims(subject)
        slopes.hold(case, subject.claims)
    return case


class Subject:
    """A case as one front end imported it. `claims` about slopes are collected, to share their secants."""

    def __init__(self, case, network, runtime, folder):
        self.case, self.network, self.runtime, self.folder = case, network, runtime, folder
        self.graph, self.claims, self.units = network.graph, [], None
        self.ranges = ranges_on(self.graph, case.domain.fitted(case.spec.shape))

    def pick(self, *options):
        return options[self.case.rng.integers(len(options))]

    def verify(self, result):
        """An honest certificate must be accepted: a rejection is reported as a crash."""
        result.save(self.folder / "model.cert")
        certgsvd.verify(self.folder / "model.cert", self.network)


@contextlib.contextmanager
def _watched(case, part):
    counts, start = case.tally.counts, time.process_time()
    counts["part", part] += 1
    try:
        yield
    except certgsvd.InputError as error:
        if reason := _excuse(case, str(error)):
            counts["refusal", reason] += 1
        else:
            case.report("unexpected refusal", f"in {part}: {error}")
    except Exception as error:  # noqa: BLE001
        place = traceback.extract_tb(error.__traceback__)[-1]
        case.report("crash", f"in {part}: {error!r} at {place.filename}:{place.lineno}")
    counts["seconds", part] += time.process_time() - start


def _excuse(case, message):
    """Why a refusal is right, judged from the model and not from the message alone."""
    if "--box" in message and case.spec.family == "products" and not case.domain.is_bounded:
        return "a product on all inputs"
    if ("differs from the original" in message or "NaN or infinity" in message) and _float32_fails(case):
        return "float32 overflows on ordinary inputs"
    return None


@torch.no_grad()
def _float32_fails(case):
    """Whether a value, or the square that a norm or a product takes of it, leaves float32's range."""
    spec, points = case.spec, 8 * case.normal(16)
    sizes = [float(spec.estimate(points, value).abs().max()) for value in range(len(spec.steps) + 1)]
    squared = [
        source
        for step in spec.steps
        if any(word in step.name for word in ("Normalization", "GroupNorm", "L2", "LpPool", "Attention"))
        for source in step.inputs
    ]
    return max(sizes) > 1e37 or any(not 1e-19 < sizes[source] < 1e18 for source in squared)


def _of_proof(name, proof):
    return slopes.bounded(name, proof.upper.value) + slopes.constants(proof.ellipsoid)


def _upper_bounds(s):
    _hold_values(s)
    where = "local " if s.case.domain.is_bounded else ""
    try:
        s.units = bound_units(s.graph, s.ranges)
    except certgsvd.UnsupportedModel as error:
        if not (reason := _excuse(s.case, str(error))):
            raise
        s.case.tally.counts["refusal", reason] += 1
        return []
    proof, _ = upper_bound(s.graph, s.units, s.ranges, Method.ELLIPSOID, Effort.FAST, s.case.seed, silent)
    claims = slopes.bounded(f"{where}block bound", compose(s.units)[s.graph.output.index].value)
    return claims + _of_proof(
        where + ("dense ellipsoid" if proof.evidence.sections else "block bound"), proof
    )


def _hold_values(s):
    """The imported graph's enclosure holds the model's value, so the two agree to float64's last digits."""
    point = s.case.points(3)[-1]
    ball = enclose(s.graph, Ball.exact(point.view(1, *s.case.spec.shape)))
    if ball.is_finite():
        middle, reach = exact.fractions(ball.mid.flatten()), exact.fractions(ball.rad.flatten())
        s.case.expect(
            f"import for {s.runtime}",
            "exact value",
            lambda: all(abs(s.case.spec.exactly(exact.fractions(point)) - middle) <= reach),
        )


def _frequency(s):
    """The planner keeps this form for large models, so the longest stretch that allows it is forced."""
    graph = s.graph
    cuts = [u.output for u in s.units if u.output in graph.cuts and not feeds_max_pool(graph, u.nodes[-1])]
    for handover in reversed(cuts):
        section = Section(0, handover, graph.output.index)
        with contextlib.suppress(ProofFailure):
            relaxation = relax(graph, section, s.ranges)
            check_cost(relaxation)
            proof = conclude(graph, s.units, {section: searched(relaxation, 8)}, Evidence())
            return _of_proof("frequency ellipsoid", proof)
    return []


def _bracket(s):
    effort, method = s.pick(*[("fast", "ellipsoid")] * 4, ("balanced", "ellipsoid"), ("fast", "blocks"))
    bound = certgsvd.lipschitz(s.network, domain=s.case.domain, effort=effort, method=method)
    slopes.hold_witness(s.case, bound.witness)
    s.verify(bound)
    return slopes.bounded("lipschitz()", bound.upper) + slopes.constants(bound.proof.ellipsoid)


def _sdp(s):
    proof, _ = upper_bound(s.graph, s.units, s.ranges, Method.SDP, Effort.FAST, s.case.seed, silent)
    return _of_proof("SDP", proof)


def _gsvd(s):
    case, construction = s.case, s.pick("ellipsoid", "ellipsoid", "gains")
    options = {"slack": s.pick(0.1, 1e-12, 0.999), "construction": construction, "effort": "fast"}
    svd = certgsvd.gsvd(s.network, domain=case.domain, **options)
    if case.rng.random() < 0.3:
        s.verify(svd)
    U = exact.fractions(svd.U)
    skew = exact.matmul(U.T, U) - exact.fractions(torch.eye(len(U)))
    case.expect(
        "GSVD's U", "exact value", lambda: exact.squared(skew) <= Fraction(svd.orthogonality_error) ** 2
    )
    points = case.points(4)
    lengths, wanted = svd.lift(points).norm(dim=1), (points - svd.anchor.flatten()).norm(dim=1)
    # The lift is computed in plain float64, so its length is right only to that rounding.
    case.expect("GSVD's lift", "float64", lambda: torch.allclose(lengths, wanted, rtol=1e-12, atol=0))
    return slopes.decomposition(f"GSVD by {construction}", svd)


def _hold_radii(s, names, x, labels, found, norm, float32):
    for name, sample, label, radius in zip(names, x, labels.tolist(), found.tolist(), strict=True):
        runtime = s.runtime if float32 else None
        radii.hold(s.case, radii.Claim(f"radius by {name}", sample, label, radius, norm, runtime))
        s.case.tally.counts["radius", f"L{norm} {'float32' if float32 else 'real'}"] += radius > 0


def _radius(s, effort="fast"):
    x, norm, arithmetic = radii.samples(s.case), s.pick(2, math.inf), s.pick("float32", "float32", "real")
    if len(x):
        options = {"norm": norm, "arithmetic": arithmetic, "effort": effort}
        result = certgsvd.radius(s.network, x, domain=s.case.domain, **options)
        _hold_radii(s, result.method, x, result.label, result.radius, norm, arithmetic == "float32")
        s.verify(result)
    return []


def _one_route(s):
    """With no attack to cap the radius, and no better route to hide this one."""
    case, route = s.case, s.pick(CONSTANTS, CONSTANTS, CROWN, CROWN, CROWN, OPTIMISED, ANCHORED)
    norm, float32 = 2 if route == ANCHORED else s.pick(2, math.inf), s.pick(True, True, False)
    x, setting = radii.samples(case), setting_of(s.network, norm, float32, case.domain)
    x = x[-2:-1] if route == ANCHORED else x
    if len(x) and (setting.constants or route in (CROWN, OPTIMISED)):
        batch = x.view(-1, *case.spec.shape)
        labels, ceilings = setting.classifier.predict(batch), 1.25 * radii.linear_distances(case, x, norm)
        with contextlib.suppress(ProofFailure):
            found = best_radii(setting, route, batch, labels, ceilings, steps=2 if route == ANCHORED else 5)
            _hold_radii(s, [route] * len(x), x, labels, found, norm, float32)
    return []


def _output_ranges(s):
    """The bounds behind CROWN's radii, which a change of class tests only beside a boundary."""
    case, float32, norm = s.case, s.pick(True, True, True, False), s.pick(2, math.inf)
    x, reach = case.points(4).float().double(), torch.tensor([0, 0, 1e-4, 0.3], dtype=torch.float64)
    rows = torch.eye(s.network.output_size, dtype=torch.float64)[: slopes.MOST_OUTPUTS]
    region = Region(x.view(-1, *case.spec.shape), reach, norm)
    specs = torch.cat([rows, -rows]).expand(len(x), -1, -1)
    low, negated_high = margin_bounds(s.graph, region, specs, float32=float32).chunk(2, 1)
    radii.hold_ranges(case, x, reach, norm, (low, -negated_high), s.runtime if float32 else None)
    return []


def _through_torch(s):
    spec = s.case.spec
    other = Subject(s.case, certgsvd.trace(spec.module, torch.zeros(1, *spec.shape)), "torch", s.folder)
    if any("as torch rounds them" in sentence for sentence in other.graph.assumptions):
        # A mask that hides every entry leaves a constant. The claims are then about its rounded value.
        s.case.tally.counts["skipped", "a stated assumption on a folded constant"] += 1
        return []
    claims = _upper_bounds(other) + _output_ranges(other)
    return claims + (_one_route(other) if _classifies(other) else [])


def _is_bounded(s):
    return s.units is not None


def _classifies(s):
    return s.case.spec.logits is not None


# Each part's share of the models that it fits, and what it does.
PARTS = {
    "frequency": (0.8, lambda s: _is_bounded(s) and s.case.spec.family == "image", _frequency),
    "sdp": (0.04, lambda s: _is_bounded(s) and s.case.spec.family in ("planar", "vector"), _sdp),
    "output ranges": (0.5, lambda s: True, _output_ranges),
    "gsvd": (0.06, lambda s: _is_bounded(s) and s.network.output_size <= MOST_GSVD_OUTPUTS, _gsvd),
    "one route": (0.12, _classifies, _one_route),
    "torch": (0.03, lambda s: True, _through_torch),
    "witness": (0.01, _is_bounded, _bracket),
    "fast radius": (0.015, _classifies, _radius),
    "balanced radius": (0.005, _classifies, lambda s: _radius(s, "balanced")),
}
