"""Makes a command of a function: option groups, checked outputs, the progress bar, and the exit status."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from certgsvd.cli import streams
from certgsvd.cli.groups import Data, Where
from certgsvd.cli.interrupts import Interrupts
from certgsvd.cli.outputs import Written
from certgsvd.faults import users_cause
from certgsvd.files import check_apart
from certgsvd.progress import progress_bar
from certgsvd.reporting.text import omissions, printable

NOT_PROVED, BAD_INPUT, OWN_FAULT = 1, 2, 3

JSON_OPTION = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Print one JSON document instead.")],
)


@dataclass(frozen=True)
class Outcome:
    """A command's answer for programs, the same for people (anything that rich prints), and its verdict."""

    document: dict[str, Any]
    display: Any
    holds: bool = True
    failing_status: int = NOT_PROVED


def command(run: Callable[..., Outcome]) -> Callable[..., None]:
    """Make a typer command of `run`.

    A parameter whose type is a dataclass becomes one option per field, and `progress` is supplied.
    """
    own = {name: p for name, p in inspect.signature(run).parameters.items() if name != "progress"}
    groups = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}  # type: ignore[arg-type]
    flat = [p for name in own for p in (fields[name].values() if name in groups else [own[name]])]
    marks = {p.name: getattr(p.annotation, "__metadata__", ()) for p in own.values()}
    outputs = {name: mark for name in own for mark in marks[name] if isinstance(mark, Written)}

    def checked(**values: Any) -> Outcome:
        written = {name: mark.check(values[name]) for name, mark in outputs.items() if values[name]}
        check_apart(written.values(), _paths_in(values[name] for name in own if name not in outputs))
        return _with_omissions(run(**values | written), values.values())

    @functools.wraps(run)
    def typer_command(as_json: bool, **values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})  # type: ignore[operator]
        raise typer.Exit(_status(functools.partial(checked, **values), as_json))

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in [*flat, JSON_OPTION]]
    typer_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    typer_command.__annotations__ = {p.name: p.annotation for p in parameters}
    return typer_command


def _with_omissions(outcome: Outcome, values: Iterable[Any]) -> Outcome:
    """Whatever the command, its answer ends with what its options left out of the files."""
    from rich.console import Group

    groups = {type(value): vars(value) for value in values if isinstance(value, Where | Data)}
    notes = omissions(groups.get(Where, {}).get("vnnlib"), groups.get(Data, {}).get("limit"))
    if not notes:
        return outcome
    document = outcome.document | {"notes": [*outcome.document.get("notes", ()), *notes]}
    display = Group(outcome.display, "", *map(printable, notes))
    return dataclasses.replace(outcome, document=document, display=display)


def _paths_in(values: Iterable[Any]) -> Iterator[Path]:
    """A group's method `files` gives those that it names in text."""
    for value in values:
        if isinstance(value, Path):
            yield value
        elif isinstance(value, list):
            yield from _paths_in(value)
        elif dataclasses.is_dataclass(value):
            yield from _paths_in(vars(value).values())
            yield from getattr(value, "files", tuple)()


def _status(run: Callable[..., Outcome], as_json: bool) -> int:
    with Interrupts() as interrupts:
        try:
            outcome = _with_progress(run, interrupts)
            streams.answer(outcome.document if as_json else outcome.display, as_json)
        except (Exception, SystemExit, KeyboardInterrupt) as error:  # noqa: BLE001
            if stop := interrupts.behind(error):
                return streams.complain(f"interrupted by {stop.name}; nothing is proved", 128 + stop)
            if cause := users_cause(error):
                return streams.complain(cause, BAD_INPUT)
            streams.tell(traceback.format_exc().rstrip())
            return streams.complain(
                "this is a fault in certgsvd, and nothing is proved; please report it", OWN_FAULT
            )
    return 0 if outcome.holds else outcome.failing_status


def _with_progress(run: Callable[..., Outcome], interrupts: Interrupts) -> Outcome:
    # A model's own code may print, and stdout is for the answer alone.
    with progress_bar("Loading") as show, contextlib.redirect_stdout(sys.stderr):

        def progress(doing: str, done: float) -> None:
            interrupts.raise_again()
            show(printable(doing), done)

        outcome = run(progress=progress)
    interrupts.raise_again()
    return outcome
