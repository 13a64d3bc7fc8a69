"""From a network and samples to a bracket on each sample's robustness radius."""

import contextlib
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from certgsvd.analyses.radius.defaults import arithmetic_for, rule_for
from certgsvd.analyses.radius.result import Radii
from certgsvd.analyses.radius.samples import checked_classes, checked_eps, each_eps, gathered
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.graph import Graph
from certgsvd.core.options import Arithmetic, Progress, Task, silent
from certgsvd.core.radii.classifier import Classifier
from certgsvd.core.radii.query import Constants, Query
from certgsvd.core.radii.routes import FORM
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.frontends.arguments import Inputs, Model, as_domain
from certgsvd.frontends.data.streams import require_order
from certgsvd.frontends.labels import as_labels
from certgsvd.frontends.spool import Spool, release_pages
from certgsvd.frontends.units import require_meant_units
from certgsvd.options import Effort, Engine, Method, checked_timeout, choose
from certgsvd.runs.connection import devices
from certgsvd.runs.findings import Findings
from certgsvd.runs.job import Job
from certgsvd.runs.journal import Journal
from certgsvd.runs.pilot import with_routes
from certgsvd.runs.schedule import in_order
from certgsvd.search.ellipsoids.matrices import affordable_matrices
from certgsvd.search.ellipsoids.methods import upper_bound
from certgsvd.search.radii.search import crown_is_affordable

NO_ATTACK = "No attack was run, so nothing shows how far the true radii lie above these."


@public
@standard_settings()
def radius(
    network: Model,
    x: Any,
    y: Any = None,
    *,
    norm: float | str = 2,
    eps: float | Sequence[float] | Tensor | None = None,
    eps_only: bool = False,
    attack: bool = True,
    domain: Inputs = None,
    arithmetic: str | None = None,
    task: str | None = None,
    threshold: float | None = None,
    tolerance: float | None = None,
    raw_pixels: bool = False,
    ignore_labels: bool = False,
    classes: Sequence[str] | None = None,
    example: Tensor | None = None,
    engine: str = Engine.NATIVE,
    effort: str = Effort.BALANCED,
    splitting: float = 1.0,
    global_only: bool = False,
    timeout: float | None = None,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
    enough: Callable[[Findings], bool] = lambda found: False,
    journal: str | Path | Journal | None = None,
    ray: str | None = None,
) -> Radii:
    """Prove that each sample keeps its label on the closed ball of its `.radius`, within the domain.

    That holds for the real-valued function and for execution in `arithmetic`, by default the model's own.
    The class is the largest output, or 1 where a single output exceeds `threshold`. With `task="multilabel"`
    each output is held against the threshold. Outputs that leave the rule in doubt are refused without these.
    With `task="regression"`, no output moves by more than `tolerance` from its value at the sample.
    `raw_pixels` says that images of whole numbers up to 255 are what the model takes.
    `x` is a batch, a list of samples, a Dataset, a DataLoader, or the path of a data file or of a folder of
    images. Without labels, or with `ignore_labels`, the prediction is the label. `classes` names the classes.
    With `eps`, a number or one for each sample, costly routes serve only undecided samples.
    Without `attack`, no counterexample is looked for. `splitting` multiplies the effort's work on branch and
    bound. With `timeout`, that goes on after the effort's work until about so many seconds have passed.
    With `global_only`, only the routes that rest on the global bound are tried, which are far quicker.
    `enough` sees each chunk's findings in turn; once it returns True, the later samples are left out.
    Finished chunks are kept in the folder `journal`, from which a rerun resumes. `ray` is the address of a
    Ray cluster that does the work, or "local".
    """
    engine, effort = choose(Engine, engine), choose(Effort, effort)
    norm, domain = check_norm(norm), as_domain(domain)
    if isinstance(aim := checked_eps(eps), Tensor):
        require_order(x, "an eps for each")
    if eps is None and eps_only:
        raise InputError("--eps must be a positive number, and --eps-only needs it")
    if not 0 <= splitting < math.inf:
        raise InputError(f"--splitting must be a number that is 0 or more, not {splitting!r}")
    timeout = None if timeout is None else checked_timeout(timeout)
    if timeout is not None and engine is not Engine.NATIVE:
        raise InputError("--timeout is for branch and bound, which --engine auto-lirpa does not do")
    if global_only and (timeout is not None or engine is not Engine.NATIVE):
        raise InputError("--global-only leaves out what --timeout and --engine auto-lirpa are for")
    if journal is not None and engine is not Engine.NATIVE:
        raise InputError("a journal is proved again when it is read, which auto_LiRPA's radii cannot be")
    # A regression's data may hold its targets. Labels that are given beside it are refused below.
    labelled = not ignore_labels and (task != Task.REGRESSION or y is not None)
    network, samples = gathered(network, x, y, domain, example, labelled)
    x, y, domain = samples.x, samples.y, domain.fitted(network.input_shape)
    aim = each_eps(aim, len(x)) if isinstance(aim, Tensor) else aim
    classes = checked_classes(samples.classes if classes is None else classes, network)
    arithmetic = arithmetic_for(network, arithmetic)
    arithmetic = arithmetic if engine is Engine.NATIVE else Arithmetic.REAL
    require_meant_units(x, network, domain, raw_pixels=raw_pixels)
    rule = rule_for(network, task, threshold, x, labelled=y is not None, tolerance=tolerance)
    labels = None if y is None else as_labels(y, len(x), network.output_size, rule.task == Task.MULTILABEL)
    journal = journal if isinstance(journal, Journal | None) else Journal(journal)
    with devices(device, ray) as (own_device, working_device):
        classifier = Classifier.of(network.graph.to(own_device), rule, arithmetic)
        constants = _constants(classifier.graph, norm, seed, progress) if engine is Engine.NATIVE else None
        query = Query(classifier, norm, domain.fitted(network.input_shape, own_device), constants)
        job = Job(
            network, query, effort, engine, aim, eps_only, seed, working_device, effort if attack else None
        )
        seconds = None if timeout is None else timeout / len(x)
        routes = (FORM,) if global_only else job.routes
        job = with_routes(replace(job, splitting=float(splitting), seconds=seconds, routes=routes), x, labels)
        found = _until(enough, in_order(job, job.chunks(x, labels), journal, ray is not None, progress))
    return Radii(
        **vars(found),
        network=network,
        x=x[: len(found.radius)],
        norm=norm,
        domain=domain,
        arithmetic=arithmetic,
        engine=engine,
        evidence=constants.proof.evidence if constants else None,
        rule=rule,
        labelled=y is not None,
        eps=aim[: len(found.radius)] if isinstance(aim, Tensor) else aim,
        classes=classes,
        eps_only=eps_only,
        attacked=bool(attack),
        notes=_notes(query, engine) + (() if attack else (NO_ATTACK,)),
    )


def check_norm(norm: float | str) -> float:
    if norm not in (2, "2", math.inf, "inf"):
        raise InputError(f"--norm must be 2 or inf, not {norm}")
    return float(norm)


def _until(enough: Callable[[Findings], bool], chunks: Generator[Findings, None, None]) -> Findings:
    parts, points = [], Spool()
    with contextlib.closing(chunks):
        for part in chunks:
            points.append(part.counterexamples)
            parts.append(replace(part, counterexamples=torch.empty(0)))
            release_pages()
            if enough(part):
                break
    return replace(Findings.joined(parts), counterexamples=points.joined())


def _constants(graph: Graph, norm: float, seed: int, progress: Progress) -> Constants | None:
    # An L∞ ball pays √n to become an L2 ball, which no ellipsoid wins back.
    method = Method.ELLIPSOID if norm == 2 else Method.BLOCKS
    return Constants.of(
        graph,
        affordable_matrices(graph),
        lambda units: upper_bound(graph, units, {}, method, Effort.FAST, seed, progress)[0],
        progress,
    )


def _notes(query: Query, engine: Engine) -> tuple[str, ...]:
    if engine is not Engine.NATIVE:
        return ("auto_LiRPA does not control rounding, so these radii are not proved.",)
    if not crown_is_affordable(query):
        return ("The model is too large for bound propagation, so only its Lipschitz constants are used.",)
    return ()
