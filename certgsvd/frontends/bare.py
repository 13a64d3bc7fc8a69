"""Loads a model only to run it, so that it may use any op. Nothing can be proved about the result."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from certgsvd.calls import public
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends import layers
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.locating import ModelFile, located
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
    classes: tuple[int, ...] | tuple[str, ...] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.original(x)


@public
def load_bare(model: str | Path, **options: Any) -> BareModel:
    """Take what `certgsvd.load` takes, but leave the model in its own runtime, on the CPU.

    The result maps (batch, *input_shape) to (batch, outputs), after any (x − mean)/std. It suits `estimate`,
    `guided_attack` and `detection`, which only query a model.
    """
    with located(model, **options) as found:
        assumptions, classes = tuple(found.ports.sentences()), None
        if isinstance(found, ModelFile):
            name, published = found.path.name, False
            run, shape, classes = (_open_onnx if found.is_onnx else _open_archive)(
                found.path, found.shape, found.ports
            )
        else:
            name, shape, published = found.name, found.shape, found.published
            assumptions += found.untrained_assumptions()
            module = found.module.requires_grad_(False)
            run = batched_if_possible(one_at_a_time(module, name, shape, found.ports))
    return BareModel(
        _normalized(run, shape, found.mean, found.std), name, shape, assumptions, published, classes
    )


def _normalized(run: Run, shape: Shape, mean: Statistics, std: Statistics) -> Run:
    if mean is None and std is None:
        return run
    builder = Builder(shape)
    normalization = builder.finish(layers.normalize_input(builder, mean, std))
    return lambda x: run(evaluate(normalization, x.to("cpu", torch.float64)).view(x.shape))


def _open_onnx(path: Path, shape: Shape | None, ports: Ports) -> tuple[Run, Shape, Any]:
    from certgsvd.frontends.onnx.model_file import read_model
    from certgsvd.frontends.onnx.runtime import own_runtime
    from certgsvd.frontends.onnx.signature import signature_of

    model, classes = read_model(path, ports)
    signature = signature_of(model, shape, path.name)
    Builder(signature.sample).check_size(signature.shape(signature.batch or 1))
    runtime = own_runtime(model, signature, path.name)
    return lambda x: runtime(x.detach().cpu()), signature.sample, classes


def _open_archive(path: Path, shape: Shape | None, ports: Ports) -> tuple[Run, Shape, Any]:
    source = open_archive(path, shape, ports)[1]
    return source, source.input_shape, None
