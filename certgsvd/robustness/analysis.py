"""From a network and samples to a bracket on each sample's robustness radius."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from certgsvd.bounds.analysis import upper_bound
from certgsvd.errors import InputError
from certgsvd.graph.domain import EVERYWHERE, Domain, as_batch
from certgsvd.graph.graph import Graph
from certgsvd.graph.labels import as_labels
from certgsvd.graph.network import Network
from certgsvd.options import Arithmetic, Effort, Engine, Method, Progress, choose, resolve_device, silent
from certgsvd.robustness.classifier import Classifier
from certgsvd.robustness.job import Job
from certgsvd.robustness.result import Findings, Radii
from certgsvd.robustness.search import crown_is_affordable
from certgsvd.robustness.setting import Constants, Setting

MOST_CLASSES = 2**13


def radius(
    network: Network,
    x: Any,
    y: Any = None,
    *,
    norm: float | str = 2,
    eps: float | None = None,
    eps_only: bool = False,
    domain: Domain = EVERYWHERE,
    arithmetic: str = Arithmetic.FLOAT32,
    engine: str = Engine.NATIVE,
    effort: str = Effort.BALANCED,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
    enough: Callable[[Findings], bool] = lambda found: False,
) -> Radii:
    """Prove that each sample keeps its label on the closed ball of its `.radius`, within the domain.

    That holds for the real-valued function and, unless `arithmetic` is "real", for float32 execution.
    Without `y`, the prediction is the label. With `eps`, costly routes serve only undecided samples.
    `enough` sees each chunk's findings in turn; once it returns True, the later samples are left out.
    """
    arithmetic, engine, effort = (
        choose(Arithmetic, arithmetic),
        choose(Engine, engine),
        choose(Effort, effort),
    )
    norm, domain = check_norm(norm), domain.fitted(network.input_shape)
    if (eps is None and eps_only) or (eps is not None and not 0 < eps < math.inf):
        raise InputError("--eps must be a positive number, and --eps-only needs it")
    if network.output_size > MOST_CLASSES:
        raise InputError(
            f"the model has {network.output_size:,} outputs, past the limit of {MOST_CLASSES:,} classes"
        )
    x = checked_samples(x, network, domain)
    labels = None if y is None else as_labels(y, len(x), network.output_size)
    classifier = Classifier.of(network.graph.to(resolve_device(device)))
    constants = _constants(classifier.graph, norm, seed, progress) if engine is Engine.NATIVE else None
    float32 = arithmetic is Arithmetic.FLOAT32 and engine is Engine.NATIVE
    setting = Setting(
        classifier, norm, domain.fitted(network.input_shape, classifier.graph.device), float32, constants
    )
    job = Job(network, setting, effort, engine, eps, eps_only, seed)
    parts = []
    for first in range(0, len(x), size := setting.chunk_size):
        last = min(first + size, len(x))

        def report(doing: str, done: float, first: int = first, last: int = last) -> None:
            progress(f"Samples {first + 1} to {last}: {doing}", (first + done * (last - first)) / len(x))

        parts.append(job.run(x[first:last], None if labels is None else labels[first:last], first, report))
        if enough(parts[-1]):
            break
    return Radii(
        **vars(Findings.joined(parts)),
        network=network,
        x=x[:last],
        norm=norm,
        domain=domain,
        arithmetic=Arithmetic.FLOAT32 if float32 else Arithmetic.REAL,
        engine=engine,
        evidence=constants and constants.proof.evidence,
        eps=eps,
        notes=_notes(setting, engine),
    )


def check_norm(norm: float | str) -> float:
    if norm not in (2, "2", math.inf, "inf"):
        raise InputError(f"--norm must be 2 or inf, not {norm}")
    return float(norm)


def checked_samples(x: Any, network: Network, domain: Domain) -> Tensor:
    if str(getattr(x, "dtype", "")).endswith("uint8"):
        raise InputError("the samples are uint8, whose scale is ambiguous; convert them as the model expects")
    samples = as_batch(x, network.input_shape, "the data").detach().cpu()
    if not len(samples):
        raise InputError("the data holds no samples")
    outside = (~torch.cat([domain.contains(part) for part in samples.split(1024)])).nonzero()[:, 0]
    if len(outside):
        raise InputError(
            f"sample {int(outside[0])} lies outside {domain.description}, as do {len(outside) - 1} more; "
            "widen --box, or rescale the data with --scale"
        )
    return samples


def _constants(graph: Graph, norm: float, seed: int, progress: Progress) -> Constants | None:
    # An L∞ ball pays √n to become an L2 ball, which no ellipsoid wins back.
    method = Method.ELLIPSOID if norm == 2 else Method.BLOCKS
    return Constants.of(
        graph, lambda units: upper_bound(graph, units, {}, method, Effort.FAST, seed, progress)[0], progress
    )


def _notes(setting: Setting, engine: Engine) -> tuple[str, ...]:
    if engine is not Engine.NATIVE:
        return ("auto_LiRPA does not control rounding, so these radii are not certified.",)
    if not crown_is_affordable(setting):
        return ("The model is too large for bound propagation, so only its Lipschitz constants are used.",)
    return ()
