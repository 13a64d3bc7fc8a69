"""What every public call does first: it holds its arguments against its signature, and opens a bar."""

import difflib
import functools
import inspect
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from certgsvd.core.errors import InputError
from certgsvd.progress import progress_bar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A call shows no bar until it has run for so many seconds.
BAR_DELAY = 1.0
MOST_SEED = 2**63 - 1
ARRAYS = (torch.Tensor, np.ndarray)
# For an annotation, what counts as one, and its name in a message.
KINDS: dict[Any, tuple[Any, str]] = {
    types.NoneType: (types.NoneType, "None"),
    bool: (bool, "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "a string"),
    Path: (os.PathLike, "a path"),
    torch.Tensor: (ARRAYS, "a tensor"),
    tuple: ((tuple, list, *ARRAYS), "a tuple"),
    Sequence: ((Sequence, *ARRAYS), "a sequence"),
    Callable: (Callable, "a function"),
}


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The function, raising InputError for arguments that its signature and its annotations rule out.

    NumPy's and torch's scalars count as numbers, and a torch.device as its name. A `progress` that is left
    out or True shows a bar on a terminal or in a notebook, and one that is None or False shows none.
    """

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Result:
        signature = _signature(function)
        shown = kwargs.get("progress", True) if "progress" in signature.parameters else False
        if "progress" in signature.parameters and (shown is None or isinstance(shown, bool)):
            kwargs.pop("progress", None)
        bound = _bound(function.__qualname__, signature, args, kwargs)
        if shown is not True:
            return function(*bound.args, **bound.kwargs)
        with progress_bar(function.__name__, BAR_DELAY) as bound.arguments["progress"]:
            return function(*bound.args, **bound.kwargs)

    return call


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    # The result's annotation is left alone, since it may name what is imported only for type checkers.
    signature = inspect.signature(function)
    quoted = any(isinstance(parameter.annotation, str) for parameter in signature.parameters.values())
    return inspect.signature(function, eval_str=quoted)


def _bound(
    name: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        unknown = next((key for key in kwargs if key not in signature.parameters), "")
        close = difflib.get_close_matches(unknown, signature.parameters, 1)
        way_out = f"did you mean {close[0]}?" if close else f"it takes {', '.join(signature.parameters)}"
        raise InputError(f"{name}: {error}; {way_out}") from None
    for key, value in bound.arguments.items():
        parameter = signature.parameters[key]
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            bound.arguments[key] = _checked(f"{name}: {key}", value, parameter.annotation)
    if not 0 <= (seed := bound.arguments.get("seed") or 0) <= MOST_SEED:
        raise InputError(f"{name}: seed must be from 0 to {MOST_SEED}, not {seed}")
    return bound


def _checked(what: str, value: Any, annotation: Any) -> Any:
    choices = _choices(annotation)
    if isinstance(value, torch.device):
        value = str(value)
    # Where a tensor is wanted it stays one, with its gradient.
    scalar = isinstance(value, (np.generic, *ARRAYS)) and not value.ndim and torch.Tensor not in choices
    if scalar and not {bool, int, float}.isdisjoint(choices):
        value = value.item()
    if not any(_fits(value, choice) for choice in choices):
        *others, last = dict.fromkeys(map(_in_words, choices))
        wanted = f"{', '.join(others)} or {last}" if others else last
        plain = isinstance(value, str | numbers.Number | list | tuple | None)
        given = reprlib.repr(value) if plain else f"a {type(value).__name__}"
        raise InputError(f"{what} must be {wanted}, not {given}")
    return value


def _choices(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _fits(value: Any, choice: Any) -> bool:
    kind = typing.get_origin(choice) or choice
    if choice in (Any, inspect.Parameter.empty) or not isinstance(kind, type):
        return True
    if (isinstance(value, bool) and kind in (int, float)) or (isinstance(value, str) and kind is Sequence):
        return False
    accepted: Any = KINDS.get(kind, (kind,))[0]
    if not isinstance(value, accepted):
        return False
    parts = typing.get_args(choice)
    if isinstance(value, ARRAYS) or kind not in (Sequence, tuple) or not parts:
        return True
    if kind is tuple and parts[-1] is not ...:
        return len(value) == len(parts)
    return all(any(_fits(item, own) for own in _choices(parts[0])) for item in value)


def _in_words(choice: Any) -> str:
    kind, parts = typing.get_origin(choice) or choice, typing.get_args(choice)
    if kind is tuple and parts and parts[-1] is not ...:
        return f"a tuple of {len(parts)}"
    if kind in (Sequence, tuple) and parts and parts[0] in (int, float, str):
        return f"a sequence of {_in_words(parts[0]).removeprefix('a ')}s"
    return KINDS[kind][1] if kind in KINDS else f"a {kind.__name__}"
