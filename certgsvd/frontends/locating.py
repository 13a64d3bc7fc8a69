"""What `load` and `load_bare` share: from a model's name and options to its file or its built module."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.ops import Shape
from certgsvd.files import not_a_file, reading
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.data.arrays import READERS, read_arrays
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.ports import Ports, as_fixed
from certgsvd.frontends.sources import names_onnx


@dataclass(frozen=True, eq=False)
class ModelFile:
    """A .onnx file, or a .pt2 file that the user trusts. `shape` is a sample's, if the user gave it."""

    path: Path
    shape: Shape | None
    ports: Ports
    mean: Statistics
    std: Statistics

    @property
    def is_onnx(self) -> bool:
        return names_onnx(self.path)


@dataclass(frozen=True, eq=False)
class ModelCode:
    """A module from a factory or a hub, in eval mode. `published` says that `mean` and `std` are the hub's.

    `untrained_assumptions` refuses random weights that were not meant, so every user of the module calls it.
    """

    name: str
    module: nn.Module
    shape: Shape
    ports: Ports
    mean: Statistics
    std: Statistics
    published: bool
    untrained_assumptions: Callable[[], tuple[str, ...]]


@contextlib.contextmanager
@public
def located(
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
) -> Iterator[ModelFile | ModelCode]:
    """The model that `load`'s arguments name. Its code can import its neighbours until the context ends."""
    name, path = str(model), Path(model)
    shape = None if input_shape is None else Builder(tuple(input_shape)).input.shape
    ports = Ports(input, {key: _fixed_value(key, value) for key, value in (fixed or {}).items()}, output)
    if names_onnx(path) or path.suffix.lower() == ".pt2":
        _require_whole_model(path, weights, trust_pickle)
        yield ModelFile(path, shape, ports, mean, std)
        return
    from certgsvd.frontends.building import built_module
    from certgsvd.frontends.hub import takes_tokens

    with built_module(name, weights, shape, trust_pickle) as (module, origin):
        if name.startswith("hf:") and input is None and takes_tokens(module):
            ports = replace(ports, input="inputs_embeds")
        # The published statistics are for pixels, not for a layer within the model.
        at_pixels = input in (None, "0", *inspect.signature(module.forward).parameters)
        published = origin.published() if mean is None and std is None and at_pixels else None
        mean, std = published or (mean, std)
        assumptions = partial(origin.untrained_assumptions, module, ports, untrained)
        yield ModelCode(name, module, origin.shape, ports, mean, std, published is not None, assumptions)


def _fixed_value(name: str, value: Tensor | str | Path) -> Tensor:
    if not isinstance(value, str | Path):
        return as_fixed(name, value)
    path = Path(value)
    if not path.is_file():
        raise InputError(f"--fix {name}: {not_a_file(path)}")
    if path.suffix.lower() not in READERS:
        raise InputError(f"--fix {name}: {path} is not a file that ends in {', '.join(READERS)}")
    with reading(path):
        return read_arrays(path)[0]


def _require_whole_model(path: Path, weights: str | Path | None, trust_pickle: bool) -> None:
    if not path.is_file():
        raise not_a_file(path)
    if weights is not None:
        raise InputError(f"{path} holds its own weights; drop --weights")
    if path.suffix.lower() == ".pt2" and not trust_pickle:
        raise InputError(
            f"loading {path} unpickles it, which can run code; pass --trust-pickle if you trust the file"
        )
