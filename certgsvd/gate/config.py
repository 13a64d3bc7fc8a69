"""Reads certgsvd.toml, or [tool.certgsvd] in pyproject.toml."""

import contextlib
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from certgsvd.core.errors import InputError
from certgsvd.files import Limit, reading
from certgsvd.frontends.sources import model_files
from certgsvd.gate.requirements import (
    BACKSLASHES,
    KINDS,
    OnRadii,
    Positive,
    Table,
    TaskName,
    Text,
    refuse_unknown,
    validated,
)

OWN_FILE, PROJECT_FILE = "certgsvd.toml", "pyproject.toml"
LIMIT = Limit(2**22, "is it the configuration file?")
# For a file that does not parse, by the characters that are the usual cause.
HINTS = {
    "\\": BACKSLASHES,
    "\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}": "it holds a no-break or invisible space: retype the line",
    "“”‘’": "it holds curly quotes, and TOML takes straight ones",
}

Numbers = Annotated[list[float], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class Entry(Table):
    """One [models.NAME] table. Its keys are the command line's options, and `require`."""

    model: Text
    weights: Text | None = None
    input_shape: list[int] | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    trust_pickle: bool = False
    untrained: bool = False
    input: Text | None = None
    fix: dict[str, Text] | None = None
    output_name: Text | Annotated[int, Field(ge=0)] | None = None
    task: TaskName | None = None
    threshold: float | None = None
    output_tolerance: Positive | None = None

    data: Text | None = None
    label_column: str | int | None = None
    limit: Annotated[int, Field(ge=1)] | None = None
    scale: Positive | None = None
    layout: Literal["channels-first", "channels-last"] | None = None

    box: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    center: Text | None = None
    within: Positive | None = None
    vnnlib: Text | None = None

    effort: Literal["fast", "balanced", "thorough"] = "balanced"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    require: Annotated[
        list[dict[str, Any]], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)
    ] = Field(default_factory=list)


def entry(table: Any) -> Entry:
    if not isinstance(table, dict):
        raise InputError("it must be a table; start it with a line such as [models.NAME]")
    if misplaced := [
        key for key in (*KINDS, *OnRadii.model_fields, "timeout") if key in table.keys() - Entry.model_fields
    ]:
        raise InputError(f"{misplaced[0]} belongs in a requirement: require = [{{ {misplaced[0]} = ... }}]")
    found = validated(Entry, table)
    if not found.require:
        raise InputError("it has no requirement; add one, such as require = [{ max_lipschitz = 100 }]")
    return found


def find_config(given: str | Path | None) -> Path:
    """The file itself, or the one in that folder. The default is the current folder."""
    path = Path(given or "")
    if path.is_file():
        return path
    if not path.is_dir():
        raise InputError(f"{path} is not a file; check the path")
    own, project = path / OWN_FILE, path / PROJECT_FILE
    if own.is_file() and project.is_file() and _tool_table(_toml(project)) is not None:
        raise InputError(f"both {own} and {project} configure certgsvd; name the one to check")
    if not own.is_file() and not project.is_file():
        raise InputError(f"{path.resolve()} has no {OWN_FILE} or {PROJECT_FILE}; name the file to check")
    return own if own.is_file() else project


def read_models(path: Path) -> dict[str, Any]:
    """Each model's table, still unchecked, so that a mistake in one leaves the others usable."""
    whole = _toml(path)
    content = _tool_table(whole)
    if content is None and path.name == PROJECT_FILE:
        raise InputError(f"{path} has no [tool.certgsvd] table; add one, or write a {OWN_FILE}")
    if content is not None and "models" in whole:
        raise InputError(f"{path} has both [models] and [tool.certgsvd]; move the models into one of them")
    content = whole if content is None else content
    try:
        refuse_unknown(content, ["models"])
    except InputError as error:
        raise InputError(f"{path}: {error} (each model has a table [models.NAME])") from None
    models = content.get("models")
    if not isinstance(models, dict) or not models:
        raise InputError(f"{path} has no requirement; add a table [models.NAME] with 'model' and 'require'")
    return models


def files_named(given: str | Path | None) -> Iterator[Path]:
    """The configuration and every file that it may name, even under a misspelt key."""
    # `check` reports what is wrong with it.
    with contextlib.suppress(InputError, OSError):
        yield (path := find_config(given))
        for text in _texts(read_models(path)):
            yield from model_files(text, path.parent)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)


def _tool_table(content: dict[str, Any]) -> dict[str, Any] | None:
    tools = content.get("tool")
    return tools["certgsvd"] if isinstance(tools, dict) and isinstance(tools.get("certgsvd"), dict) else None


def _toml(path: Path) -> dict[str, Any]:
    # Empty is valid TOML, and some projects keep such a pyproject.toml.
    if not path.stat().st_size:
        return {}
    with reading(path, LIMIT):
        try:
            text = path.read_text(encoding="utf-8-sig")
            return tomllib.loads(text)
        except UnicodeDecodeError:
            raise InputError("it is not UTF-8 text, as TOML must be; save it as UTF-8") from None
        except (ValueError, RecursionError) as error:
            hints = [hint for letters, hint in HINTS.items() if set(letters) & set(text)]
            raise InputError("; ".join([f"it is not valid TOML: {error}", *hints])) from None
