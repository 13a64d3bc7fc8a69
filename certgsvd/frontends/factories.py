"""Builds the module that `file.py:factory` or `module:factory` names."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Container, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from certgsvd.core.errors import InputError
from certgsvd.files import not_a_file
from certgsvd.frontends.checkpoints import TORCH_SUFFIXES
from certgsvd.frontends.pytorch.isolation import private_randomness, summary

FORMS = "a .onnx, .onnx.gz, .nnet or .pt2 file, file.py:factory, module:factory, timm:NAME or hf:NAME"


def split_factory(name: str) -> tuple[str, str]:
    place, _, factory = name.rpartition(":")
    if place and all(part.isidentifier() for part in factory.split(".")):
        return place, factory
    if Path(name, "config.json").is_file():
        raise InputError(f"{name} is a folder; if transformers saved a model there, give it as hf:{name}")
    if Path(name).is_dir():
        raise InputError(f"{name} is a folder, where a model is needed; give {FORMS}")
    if Path(name).suffix.lower() in (".safetensors", *TORCH_SUFFIXES):
        raise InputError(
            f"{name} names weights, not an architecture; give the model as file.py:factory or timm:NAME, "
            f"with --weights {name}"
        )
    if name.endswith(".py"):
        raise InputError(f"say which function or class builds the model, as in {name}:build")
    raise InputError(f"'{name}' is not a model; give {FORMS}")


@contextlib.contextmanager
def importable(place: str) -> Iterator[None]:
    """Let the model's code import its neighbours, as it would when run as a script."""
    previous = list(sys.path)
    sys.path.insert(0, str(_folder(place).resolve()))
    try:
        yield
    finally:
        sys.path[:] = previous


def _folder(place: str) -> Path:
    return Path(place).parent if place.endswith(".py") else Path()


def _module_name(place: str) -> str:
    """A file gets a name of its own, so that one called torch.py or model.py hides no other module."""
    return f"_certgsvd_model_{Path(place).stem}" if place.endswith(".py") else place


def _imported(place: str) -> ModuleType:
    if not place.endswith(".py"):
        return importlib.import_module(place)
    name = _module_name(place)
    return _execute(name, importlib.util.spec_from_file_location(name, place))


def _execute(name: str, spec: ModuleSpec | None) -> ModuleType:
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def factory_model(place: str, factory: str) -> nn.Module:
    if place.endswith(".py") and not Path(place).is_file():
        raise not_a_file(Path(place))
    try:
        source = _imported(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {place} fails ({summary(error)}); it must import on its own") from error
    return _called(source, place, factory)


def _called(source: ModuleType, place: str, factory: str) -> nn.Module:
    try:
        build: Any = functools.reduce(getattr, factory.split("."), source)
    except AttributeError as error:
        raise InputError(
            f"{place} has no '{factory}'; name a function or class that builds the model"
        ) from error
    try:
        module = build if isinstance(build, nn.Module) else build()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{place}:{factory} fails ({summary(error)}); it must build the model with no arguments"
        ) from error
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{place}:{factory} returns a {type(module).__name__}; it must return a torch.nn.Module"
        )
    return module


def rebuilt(place: str, factory: str, first: nn.Module, known: Container[str], seed: int | None) -> nn.Module:
    """The factory's model once more, sharing as little with the `first` as a new process would.

    The factory's file runs again, and so does each imported one that keeps a part of the first model,
    or that lies beside it and keeps an array. The modules `known` were imported before the first was built.
    A `seed` replaces any that the files set as they are imported, as training scripts do.
    """
    parts = {id(part) for part in (*first.modules(), *first.parameters(), *first.buffers())}
    own, neighbours = _module_name(place), {path.stem for path in _folder(place).iterdir()}

    def is_stale(name: str, module: ModuleType) -> bool:
        values = list(vars(module).values())
        if name not in known and name.partition(".")[0] in neighbours:
            return any(isinstance(value, Tensor | np.ndarray | nn.Module) for value in values)
        return any(id(value) in parts for value in values)

    stale = {
        name: module
        for name, module in list(sys.modules.items())
        if name not in (own, "__main__") and type(module) is ModuleType and is_stale(name, module)
    }
    stale[own] = sys.modules[own]
    try:
        for name, module in stale.items():
            try:
                _execute(name, module.__spec__)
            except (Exception, SystemExit):  # noqa: BLE001 - a file that registers names may refuse to run twice
                sys.modules[name] = module
        with private_randomness(seed):
            return _called(sys.modules[own], place, factory)
    finally:
        sys.modules.update(stale)
