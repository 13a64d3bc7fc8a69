"""Turns whatever names a model into a network."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph.network import Network
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.files import reading
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.building import built_module
from certgsvd.frontends.data.arrays import READERS, read_arrays
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch import load_archive, trace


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
    batch axis. With `mean` and `std` the network is x ↦ model((x − mean)/std); with neither, a timm or
    hf model takes those that it was published with. `trust_pickle` allows files whose loading can run code.
    A factory whose weights change with the seed is refused unless `untrained` says that they are meant.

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

    with built_module(name, weights, shape, trust_pickle) as (module, origin):
        published = origin.published() if mean is None and std is None else None
        mean, std = published or (mean, std)
        example = torch.empty(1, *origin.shape, device="meta")
        network = trace(module, example, mean=mean, std=std, **vars(ports))
        assumptions = (*origin.untrained_assumptions(module, ports, untrained), *network.graph.assumptions)
    graph = dataclasses.replace(network.graph, assumptions=assumptions)
    return dataclasses.replace(network, graph=graph, name=name, default_normalization=published is not None)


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
