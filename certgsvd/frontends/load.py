"""Turns whatever names a model into a network."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from certgsvd.errors import InputError
from certgsvd.files import reading
from certgsvd.frontends.arrays import READERS, read_arrays
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.checkpoints import TORCH_SUFFIXES, load_weights
from certgsvd.frontends.hub import HUBS
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch import load_archive, trace
from certgsvd.frontends.pytorch.isolation import private_randomness, summary
from certgsvd.frontends.pytorch.modules import unwrapped
from certgsvd.graph.network import Network
from certgsvd.rigor.machine import standard_settings

FORMS = "a .onnx or .pt2 file, file.py:factory, module:factory, timm:NAME or hf:NAME"
NO_WEIGHTS = (
    "No weights file was given: the weights are those that the factory returns, with the random "
    "generators seeded at 0. Unless it loads trained ones itself, this is an untrained model."
)


@standard_settings()
def load(
    model: str | Path,
    *,
    weights: str | Path | None = None,
    input_shape: Sequence[int] | None = None,
    mean: Statistics = None,
    std: Statistics = None,
    trust_pickle: bool = False,
    untrained: bool = False,
    input: str | None = None,
    fixed: Mapping[str, Tensor | str | Path] | None = None,
    output: str | None = None,
) -> Network:
    """Load a .onnx or .pt2 file, `file.py:factory`, `module:factory`, `timm:NAME` or `hf:NAME`, in eval mode.

    `weights` is a checkpoint for a factory or a timm model. `input_shape` is that of one sample, with no
    batch axis. With `mean` and `std` the network is x ↦ model((x − mean)/std). `trust_pickle` allows
    files whose loading can run code.

    Of several inputs, `input` names the one that is perturbed, and `fixed` gives each other one its value
    for a batch of one, as a tensor or a file. Of several outputs, `output` names one.
    """
    name, path = str(model), Path(model)
    shape = None if input_shape is None else Builder(tuple(input_shape)).input.shape
    values = {key: fixed_value(key, value) for key, value in (fixed or {}).items()}
    ports = Ports(input, values, output)
    if path.suffix.lower() in (".onnx", ".pt2"):
        require_whole_model(path, weights, trust_pickle)
        if path.suffix.lower() == ".pt2":
            return load_archive(path, input_shape=shape, mean=mean, std=std, ports=ports)
        from certgsvd.frontends.onnx import load_onnx

        given = {key: value for key, value in vars(ports).items() if value}
        return load_onnx(path, input_shape=shape, mean=mean, std=std, **given)

    with built_module(name, weights, shape, trust_pickle) as (module, shape):
        network = trace(module, torch.empty(1, *shape, device="meta"), mean=mean, std=std, **vars(ports))
    graph = network.graph
    if weights is None and not is_published(name):
        graph = dataclasses.replace(graph, assumptions=(NO_WEIGHTS, *graph.assumptions))
    return dataclasses.replace(network, graph=graph, name=name)


@contextlib.contextmanager
def built_module(
    name: str, weights: str | Path | None, shape: tuple[int, ...] | None, trust_pickle: bool
) -> Iterator[tuple[nn.Module, tuple[int, ...]]]:
    """A factory's or a hub's model in eval mode, and the shape of one sample."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(private_randomness(seed=0))
        # The model's code may print, and stdout is kept for results.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if is_published(name):
            hub, _, title = name.partition(":")
            module, configured = HUBS[hub](title, weights is None)
            shape = shape or configured
        else:
            place, factory = _split_factory(name)
            stack.enter_context(_importable(Path(place).parent if place.endswith(".py") else Path()))
            module = _factory_model(place, factory)
        if shape is None:
            raise InputError(f"{name} does not say what it takes; give one sample's shape with --input-shape")
        if weights is not None:
            load_weights(module, Path(weights), trust_pickle)
        module.eval()
        yield module, shape


def is_published(name: str) -> bool:
    return name.startswith(tuple(f"{hub}:" for hub in HUBS))


def fixed_value(name: str, value: Tensor | str | Path) -> Tensor:
    if not isinstance(value, str | Path):
        return torch.as_tensor(value)
    path = Path(value)
    if not path.is_file() or path.suffix.lower() not in READERS:
        raise InputError(
            f"--fix {name}: {path} is not a file that ends in {', '.join(READERS)}; check the path"
        )
    with reading(path):
        return read_arrays(path)[0]


def require_whole_model(path: Path, weights: str | Path | None, trust_pickle: bool) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path")
    if weights is not None:
        raise InputError(f"{path} holds its own weights; drop --weights")
    if path.suffix.lower() == ".pt2" and not trust_pickle:
        raise InputError(
            f"loading {path} unpickles it, which can run code; pass --trust-pickle if you trust the file"
        )


def _split_factory(name: str) -> tuple[str, str]:
    place, _, factory = name.rpartition(":")
    if place and all(part.isidentifier() for part in factory.split(".")):
        return place, factory
    if Path(name).suffix.lower() in (".safetensors", *TORCH_SUFFIXES):
        raise InputError(
            f"{name} names weights, not an architecture; give the model as file.py:factory or timm:NAME, "
            f"with --weights {name}"
        )
    if name.endswith(".py"):
        raise InputError(f"say which function or class builds the model, as in {name}:build")
    raise InputError(f"'{name}' is not a model; give {FORMS}")


@contextlib.contextmanager
def _importable(folder: Path) -> Iterator[None]:
    """Let the model's code import its neighbours, as it would when run as a script."""
    previous = list(sys.path)
    sys.path.insert(0, str(folder.resolve()))
    try:
        yield
    finally:
        sys.path[:] = previous


def _imported(place: str) -> ModuleType:
    if not place.endswith(".py"):
        return importlib.import_module(place)
    # A name of its own, so that a file called torch.py or model.py hides no other module.
    name = f"_certgsvd_model_{Path(place).stem}"
    spec = importlib.util.spec_from_file_location(name, place)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _factory_model(place: str, factory: str) -> nn.Module:
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"{place} is not a file; check the path")
    try:
        source = _imported(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {place} fails ({summary(error)}); it must import on its own") from error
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
    return unwrapped(module)
