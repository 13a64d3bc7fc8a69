"""Sends one seed's model through both front ends, and hands certgsvd's claims about it to the oracles."""

import contextlib
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import torch

import certgsvd
from certgsvd.core.certificate.digest import graph_digest
from certgsvd.domains import in_words
from tests.campaign import slopes, wrapping
from tests.campaign.case import Case, Tally
from tests.campaign.parts import EVERY_GRAPH, PARTS, Subject
from tests.crown.passes import looking_back

# These graphs are too shallow to get a lookback of their own.
LOOKBACK_EVERY = 4


def run(seed, everything=False):
    """The seed's tally, and its model in words. They depend on no other seed."""
    with contextlib.nullcontext() if seed % LOOKBACK_EVERY else looking_back(1):
        return _run(seed, everything)


def _run(seed, everything):
    case = Case.drawn(seed, Tally())
    case.tally.counts["family", case.spec.family] += 1
    # A generator of its own, so that a new part changes no seed's points.
    drawn = dict(zip(PARTS, np.random.default_rng([seed, 2]).random(len(PARTS)), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        subjects = _imported(case, Path(folder))
        for subject in subjects:
            _ask(subject, EVERY_GRAPH)
        # The two graphs are the same function, so they take turns at the costly parts.
        for subject in [case.pick(*subjects)] if subjects and not everything else subjects:
            _ask(
                subject,
                {name: part for name, part in PARTS.items() if everything or drawn[name] < part.share},
            )
    with _watched(case, "secants"):
        slopes.hold(case, [claim for subject in subjects for claim in subject.claims])
    for kind in {kind for subject in subjects for kind in subject.kinds}:
        case.tally.counts["kind", kind] += 1
    return case.tally, f"{case.spec}; on {in_words(case.domain.fitted(case.spec.shape))}"


def _from_onnx(case, folder):
    (folder / "model.onnx").write_bytes(case.spec.onnx_file)
    return certgsvd.load(folder / "model.onnx", **case.spec.statistics)


def _from_torch(case, folder):
    # A generator of its own, so that the wrappers change nothing else about a seed.
    way, module = wrapping.sometimes_wrapped(case.spec.bare_module, np.random.default_rng([case.seed, 1]))
    case.tally.counts["wrapping", way] += 1
    return certgsvd.trace(module, torch.zeros(1, *case.spec.shape), **case.spec.statistics)


FRONT_ENDS = {"onnxruntime": _from_onnx, "torch": _from_torch}


def _imported(case, folder):
    """One subject for each distinct graph. Its claims must hold in every runtime that it stands for."""
    subjects = {}
    for runtime, front_end in FRONT_ENDS.items():
        with _watched(case, f"import for {runtime}"):
            network = front_end(case, folder)
            subject = subjects.setdefault(graph_digest(network.graph), Subject(case, network, folder))
            subject.runtimes += (runtime,)
    outcome = "; ".join(" and ".join(subject.runtimes) for subject in subjects.values())
    case.tally.counts["import", outcome or "none"] += 1
    return list(subjects.values())


def _ask(subject, parts):
    for name, part in parts.items():
        if part.fits(subject):
            with _watched(subject.case, name):
                subject.claims += part.claims(subject)


@contextlib.contextmanager
def _watched(case, part):
    counts, start = case.tally.counts, time.process_time()
    counts["part", part] += 1
    try:
        yield
    except certgsvd.InputError as error:
        if reason := _excuse(case, str(error)):
            counts["refusal", f"{reason}, in {part}"] += 1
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
    if "ever crosses" in message and _keeps_its_sign(case):
        return "one output that never changes sign"
    return None


@torch.no_grad()
def _keeps_its_sign(case):
    logits = case.spec.estimate(8 * case.normal(64), case.spec.logits)
    return logits[0].numel() == 1 and bool((logits <= 0).all() or (logits >= 0).all())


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
    roots = [size for step, size in zip(spec.steps, sizes[1:], strict=True) if "SpelledL2" in step.name]
    if max(sizes) > 1e37 or max(roots, default=0) > 1e19:
        return True
    return any(not 1e-19 < sizes[source] < 1e18 for source in squared)
