"""What every command shares: option groups, the progress bar, printing, and the exit status."""

import contextlib
import dataclasses
import functools
import inspect
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from certgsvd.errors import InputError
from certgsvd.options import Progress
from certgsvd.reporting.text import printable

NOT_PROVED, BAD_INPUT, OWN_FAULT, INTERRUPTED = 1, 2, 3, 130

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

    @functools.wraps(run)
    def typer_command(as_json: bool, **values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})  # type: ignore[operator]
        raise typer.Exit(_status(functools.partial(run, **values), as_json))

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in [*flat, JSON_OPTION]]
    typer_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    typer_command.__annotations__ = {p.name: p.annotation for p in parameters}
    return typer_command


def _status(run: Callable[..., Outcome], as_json: bool) -> int:
    try:
        # A model's own code may print, and stdout is for the answer alone.
        with _progress_bar() as progress, contextlib.redirect_stdout(sys.stderr):
            outcome = run(progress=progress)
        _show(outcome, as_json)
    except (InputError, OSError) as error:
        return _complain(str(error), BAD_INPUT)
    except MemoryError:
        return _complain("out of memory; use a lower --effort or a smaller --input-shape", BAD_INPUT)
    except SystemExit:
        return _complain("the model's code called exit(); guard it with if __name__ == '__main__'", BAD_INPUT)
    except KeyboardInterrupt:
        return _complain("interrupted; nothing is proved", INTERRUPTED)
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        return _complain("this is a fault in certgsvd, and nothing is proved; please report it", OWN_FAULT)
    return 0 if outcome.holds else outcome.failing_status


def _show(outcome: Outcome, as_json: bool) -> None:
    if as_json:
        print(json.dumps(outcome.document, allow_nan=False, indent=2), flush=True)
    else:
        from rich.console import Console

        # A pipe has no width to wrap at.
        width = None if sys.stdout.isatty() else 10**6
        console = Console(highlight=False, markup=False, emoji=False, width=width)
        with console.capture() as shown:
            console.print(outcome.display)
        sys.stdout.write(shown.get().encode(console.encoding, "replace").decode(console.encoding))
        sys.stdout.flush()


def _complain(message: str, status: int) -> int:
    print(f"certgsvd: {printable(message)}", file=sys.stderr)
    return status


@contextlib.contextmanager
def _progress_bar() -> Iterator[Progress]:
    import rich.console
    import rich.progress

    console = rich.console.Console(file=sys.stderr)
    label = rich.progress.TextColumn("{task.description}", markup=False)
    columns = label, rich.progress.BarColumn(), rich.progress.TimeElapsedColumn()
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Loading", total=1)
        yield lambda doing, done: bar.update(task, description=printable(doing), completed=min(done, 0.999))
