"""Loads a model only to run it, so that it may use any op. Nothing can be proved about the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends import layers
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.building import built_module
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.load import fixed_value, require_whole_model
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch.archive import open_archive
from certgsvd.frontends.pytorch.running import batched_if_possible, one_at_a_time

Run = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class BareModel:
    """What `certgsvd.load_bare` returns: `original` and `name` as in a Network, but no graph."""

    original: Run
    name: str
    input_shape: Shape
    assumptions: tuple[str, ...] = ()
    default_normalization: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return self.original(x)


def load_bare(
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
) -> BareModel:
    """Take what `certgsvd.load` takes, but leave the model in its own runtime, on the CPU."""
    name, path = str(model), Path(model)
    shape = None if input_shape is None else Builder(tuple(input_shape)).input.shape
    ports = Ports(input, {key: fixed_value(key, value) for key, value in (fixed or {}).items()}, output)
    assumptions, published = tuple(ports.sentences()), None
    if path.suffix.lower() in OPENERS:
        require_whole_model(path, weights, trust_pickle)
        name, (run, shape) = path.name, OPENERS[path.suffix.lower()](path, shape, ports)
    else:
        with built_module(name, weights, shape, trust_pickle) as (module, origin):
            published = origin.published() if mean is None and std is None else None
            shape = origin.shape
            assumptions += origin.untrained_assumptions(module, ports, untrained)
            run = batched_if_possible(one_at_a_time(module.requires_grad_(False), name, shape, ports))
    mean, std = published or (mean, std)
    if mean is None and std is None:
        return BareModel(run, name, shape, assumptions)
    builder = Builder(shape)
    normalization = builder.finish(layers.normalize_input(builder, mean, std))
    return BareModel(
        lambda x: run(evaluate(normalization, x.to("cpu", torch.float64)).view(x.shape)),
        name,
        shape,
        assumptions,
        default_normalization=published is not None,
    )


def _open_onnx(path: Path, shape: Shape | None, ports: Ports) -> tuple[Run, Shape]:
    from certgsvd.frontends.onnx.model_file import read_model
    from certgsvd.frontends.onnx.runtime import own_runtime
    from certgsvd.frontends.onnx.signature import signature_of

    model = read_model(path, ports)
    signature = signature_of(model, shape, path.name)
    Builder(signature.sample).check_size(signature.shape(signature.batch or 1))
    runtime = own_runtime(model, signature, path.name)
    return lambda x: runtime(x.detach().cpu()), signature.sample


def _open_archive(path: Path, shape: Shape | None, ports: Ports) -> tuple[Run, Shape]:
    source = open_archive(path, shape, ports)[1]
    return source, source.input_shape


OPENERS = {".onnx": _open_onnx, ".pt2": _open_archive}
