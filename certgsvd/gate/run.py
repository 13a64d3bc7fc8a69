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

from certgsvd.errors import InputError, users_cause
from certgsvd.files import check_apart, check_writable
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.config import Entry, entry, files_named, find_config, read_models
from certgsvd.gate.decide import decide
from certgsvd.gate.requirements import requirement
from certgsvd.options import Effort, Progress, Verdict, silent

# What the model's own code, or ours, may raise.
FAILURES = (Exception, SystemExit)


@dataclass(frozen=True)
class Result:
    """One requirement's outcome. `own_fault` marks an error that is a bug in certgsvd."""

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
        if folder:
            _prepare(folder, models, path)
    except (InputError, OSError) as error:
        return [Result(str(config or "."), "configuration", "error", str(error))]
    with contextlib.chdir(path.parent):
        return [
            result
            for number, (name, table) in enumerate(models.items(), 1)
            for result in _of_model(name, table, folder and folder / _stem(number, name), progress)
        ]


def _prepare(folder: Path, models: dict[str, Any], config: Path) -> None:
    """Refuse, before any work, certificates that cannot be written or would replace a baseline."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write certificates in {folder}: {error.strerror}; name a folder") from error
    for number, name in enumerate(models, 1):
        stem = _stem(number, name)
        earlier = folder.glob(f"{stem}-*.cert")
        check_apart(map(check_writable, {folder / f"{stem}-1.cert", *earlier}), files_named(config))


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
    for position, wanted in enumerate(settings.require, 1):
        started, file = time.monotonic(), stem and Path(f"{stem}-{position}.cert")
        result = _of_requirement(name, f"requirement {position}", wanted, candidate, file)
        yield replace(result, seconds=time.monotonic() - started)


def _of_requirement(
    name: str, title: str, table: dict[str, Any], candidate: Candidate, file: Path | None
) -> Result:
    try:
        wanted = requirement(table)
        title = str(wanted)
        found = decide(wanted, candidate)
        if file:
            found.evidence.save(file)
    except FAILURES as error:
        return _failed(name, title, error)
    figures = found.lower, found.upper, found.limit, found.effort
    assumptions = candidate.network.graph.assumptions
    return Result(
        name, title, found.verdict, found.message, *figures, assumptions, str(file) if file else None
    )


def _failed(name: str, title: str, error: BaseException) -> Result:
    if cause := users_cause(error):
        return Result(name, title, "error", _with_keys(cause))
    traceback.print_exception(error)
    message = f"this is a fault in certgsvd ({error!r}); please report it"
    return Result(name, title, "error", message, own_fault=True)


def _with_keys(message: str) -> str:
    """The message, naming the file's keys in place of the command line's options."""
    for key in Entry.model_fields:
        message = re.sub(rf"(?<!\S)--{key.replace('_', '-')}(?![\w-])", f"'{key}'", message)
    return message
