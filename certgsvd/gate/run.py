"""Checks every requirement of a configuration file. An error in one leaves the others' results standing."""

import contextlib
import os
import re
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from certgsvd.analyses.prove.result import Answer
from certgsvd.analyses.radius.result import Radii
from certgsvd.analyses.ranges.result import Ranges
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress, silent
from certgsvd.domains import in_words
from certgsvd.faults import users_cause
from certgsvd.files import check_apart, check_writable
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.config import Entry, entry, files_named, find_config, read_models
from certgsvd.gate.decide import decide
from certgsvd.gate.decision import Decision
from certgsvd.gate.requirements import HoldsProperty, OnRadii, requirement
from certgsvd.options import Effort, Verdict
from certgsvd.reporting.scope import units
from certgsvd.reporting.text import omissions

# What the model's own code, or ours, may raise.
FAILURES = (Exception, SystemExit)


@dataclass(frozen=True)
class Result:
    """One requirement's outcome. `own_fault` marks an error that is a bug in certgsvd.

    `arithmetic`, `rule` and `labelled` are those of a requirement on radii. A property or a range has
    the first.
    """

    model: str
    requirement: str
    verdict: Verdict | Literal["error"]
    message: str
    lower: float | None = None
    upper: float | None = None
    limit: float | None = None
    effort: Effort | None = None
    assumptions: tuple[str, ...] = ()
    certificate: str | None = None
    seconds: float = 0.0
    own_fault: bool = False
    domain: str | None = None
    arithmetic: str | None = None
    rule: str | None = None
    labelled: bool | None = None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.model}: {self.requirement}: {self.verdict}: {self.message}"


def check(
    config: str | Path | None = None, *, certificates: str | Path | None = None, progress: Progress = silent
) -> list[Result]:
    """One or more results. The gate holds only if every verdict is "proved".

    The models are loaded and checked with the file's folder as the current one.
    """
    folder = None if certificates is None else Path(os.path.realpath(certificates))
    try:
        path = find_config(config)
        models = read_models(path)
        earlier = _prepare(folder, models, path) if folder else set()
    except (InputError, OSError) as error:
        return [Result(str(config or "."), "configuration", "error", str(error))]
    with contextlib.chdir(path.parent):
        results = [
            result
            for number, (name, table) in enumerate(models.items(), 1)
            for result in _of_model(name, table, folder and folder / _stem(number, name), progress)
        ]
    return _without_stale(earlier, results)


def _without_stale(earlier: set[Path], results: list[Result]) -> list[Result]:
    """Remove the certificates that would pass for this run's. After an error they are kept, and named."""
    stale = sorted(earlier - {Path(result.certificate) for result in results if result.certificate})
    if stale and any(result.verdict == "error" for result in results):
        note = f"These certificates are from an earlier run: {', '.join(path.name for path in stale)}."
        return [replace(r, notes=(*r.notes, note)) if r.verdict == "error" else r for r in results]
    for path in stale:
        path.unlink(missing_ok=True)
    return results


def _prepare(folder: Path, models: dict[str, Any], config: Path) -> set[Path]:
    """These models' earlier certificates. Refuses any that cannot be written or would replace a baseline."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write certificates in {folder}: {error.strerror}; name a folder") from error
    stems = [_stem(number, name) for number, name in enumerate(models, 1)]
    # A model's number changes with its place in the file.
    own = re.compile(rf"\d+-({'|'.join(stem.partition('-')[2] for stem in stems)})-\d+\.cert")
    earlier = {path for path in folder.iterdir() if own.fullmatch(path.name)}
    first = {folder / f"{stem}-1.cert" for stem in stems}
    check_apart(map(check_writable, first | earlier), files_named(config))
    return earlier


def _stem(number: int, name: str) -> str:
    """How a model's certificates are named. The number keeps apart names that a file system would merge."""
    return f"{number}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:64]}"


def _of_model(name: str, table: Any, stem: Path | None, progress: Progress) -> Iterator[Result]:
    step = "configuration"
    try:
        settings = entry(table)
        step = "loading"
        progress(f"{name}: loading", 0.0)
        candidate = Candidate.of(settings, lambda doing, done: progress(f"{name}: {doing}", done))
    except FAILURES as error:
        yield _failed(name, step, error)
        return
    network, limit = candidate.network, settings.limit if settings.data else None
    notes = (*units(network.mean, network.std), *omissions(settings.vnnlib, limit))
    for position, wanted in enumerate(settings.require, 1):
        started, file = time.monotonic(), stem and Path(f"{stem}-{position}.cert")
        result = _of_requirement(name, f"requirement {position}", wanted, candidate, file)
        yield replace(result, notes=notes, seconds=time.monotonic() - started)


def _of_requirement(
    name: str, title: str, table: dict[str, Any], candidate: Candidate, file: Path | None
) -> Result:
    try:
        wanted = requirement(table)
        title = str(wanted)
        found = decide(wanted, candidate)
        if isinstance(found.evidence, Answer) and found.verdict == "not proved":
            file = None
        if file:
            found.evidence.save(file)
    except FAILURES as error:
        return _failed(name, title, error)
    message = _with_keys(found.message) if isinstance(found.evidence, Answer) else found.message
    figures, assumptions = (
        (found.lower, found.upper, found.limit, found.effort),
        candidate.network.graph.assumptions,
    )
    certificate = str(file) if file else None
    return Result(name, title, found.verdict, message, *figures, assumptions, certificate, **_scope(found))


def _scope(found: Decision) -> dict[str, Any]:
    """The fields of a `Result` that say what the evidence is about. A property states its own inputs."""
    evidence = found.evidence
    scope: dict[str, Any] = {} if isinstance(evidence, Answer) else {"domain": in_words(evidence.domain)}
    if isinstance(evidence, Answer | Ranges | Radii):
        scope["arithmetic"] = evidence.arithmetic
    if isinstance(evidence, Radii):
        scope |= {"rule": str(evidence.rule), "labelled": evidence.labelled}
    return scope


def _failed(name: str, title: str, error: BaseException) -> Result:
    if cause := users_cause(error):
        return Result(name, title, "error", _with_keys(cause))
    traceback.print_exception(error)
    message = f"this is a fault in certgsvd ({error!r}); please report it"
    return Result(name, title, "error", message, own_fault=True)


def _with_keys(message: str) -> str:
    """The message, naming the file's keys in place of the command line's options."""
    for key in Entry.model_fields | OnRadii.model_fields | HoldsProperty.model_fields:
        message = re.sub(rf"(?<!\S)--{key.replace('_', '-')}(?![\w-])", f"'{key}'", message)
    return message.replace("--tolerance", "'output_tolerance'")
