"""From an exported program to a replayed network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from certgsvd.errors import InputError, UnsupportedModel
from certgsvd.frontends import layers, pending
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.pytorch.folding import UNINITIALISED, leaves
from certgsvd.frontends.pytorch.isolation import private_randomness, silence, summary
from certgsvd.frontends.pytorch.lowering import input_nodes, layer_name, lower
from certgsvd.frontends.pytorch.ports import Ports
from certgsvd.frontends.replay import replay
from certgsvd.graph.network import Network
from certgsvd.graph.ops import Shape

Statistics = Sequence[float] | None


@dataclass(frozen=True)
class Source:
    """A model as torch runs it. `batch` is the only batch size that it takes, if it has just one.

    `graph_for` gives its exported graph for a batch size; it serves only to name a layer in a refusal.
    `others` are the values of the program's inputs that are not perturbed, and `output` picks a result.
    """

    name: str
    forward: Callable[[Tensor], object]
    input_shape: Shape
    dtype: torch.dtype
    batch: int | None
    graph_for: Callable[[int], fx.GraphModule]
    others: Mapping[str, Any] = field(default_factory=dict)
    output: str | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """The outputs, as (len(x), p), for any number of samples."""
        size = self.batch or len(x)
        filled = x[torch.arange(-(-len(x) // size) * size) % len(x)].to("cpu", self.dtype)
        try:
            with private_randomness(), silence():
                outputs = [leaves(self.forward(part), Tensor)[0] for part in filled.split(size)]
        except Exception as error:
            raise InputError(f"{self.name}: the model fails when it is run ({summary(error)})") from error
        if outputs[0].numel() % size:
            raise InputError(
                f"{self.name}: the model does not return one output for each sample, so it mixes the "
                "samples of a batch; remove the op that reduces or indexes axis 0"
            )
        return torch.cat([output.reshape(size, -1) for output in outputs])[: len(x)]


def to_network(
    program: ExportedProgram,
    source: Source,
    mean: Statistics,
    std: Statistics,
    ports: Ports,
    fixed_batch: int = 1,
) -> Network:
    """Lower a functional program, and refuse it unless it agrees with its source."""
    builder = Builder(source.input_shape)
    for sentence in ports.sentences():
        builder.assume(sentence)
    given = {
        **dict.fromkeys(input_nodes(program), layers.normalize_input(builder, mean, std)),
        **source.others,
    }
    graph = builder.finish(lower(program, builder, given, source.output, fixed_batch))
    pending.refuse_leftovers(graph)

    def original(x: Tensor) -> Tensor:
        x = x.to("cpu", source.dtype).reshape(len(x), *source.input_shape)
        shape = (-1, *[1] * (x.ndim - 2))
        if mean is not None:
            x = x - torch.as_tensor(mean, dtype=x.dtype).reshape(shape)
        if std is not None:
            x = x / torch.as_tensor(std, dtype=x.dtype).reshape(shape)
        return source(x)

    _require_initialised(program, source)
    network = Network(graph, original, source.name, *map(layers.as_floats, (mean, std)))
    try:
        _require_independent_samples(source)
        replay(network, precision_of(program))
    except InputError as error:
        if (layer := _mixing_layer(source)) is None:
            raise
        raise UnsupportedModel(
            layer, "it mixes the samples of a batch; make it act on each sample alone, not along axis 0"
        ) from error
    return network


def precision_of(program: ExportedProgram) -> torch.dtype:
    """float64 only for a program that holds nothing coarser."""
    tensors = leaves([node.meta.get("val") for node in program.graph.nodes], Tensor)
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return torch.float64 if dtypes == {torch.float64} else torch.float32


def _probes(source: Source) -> tuple[Tensor, Tensor, Tensor]:
    """A batch, the batch with another first sample, and the batch with only its first sample kept."""
    generator = torch.Generator().manual_seed(0)
    base, other = torch.randn(2, source.batch or 2, *source.input_shape, generator=generator).to(source.dtype)
    other = 100 * other
    return base, torch.cat([other[:1], base[1:]]), torch.cat([base[:1], other[1:]])


def _require_initialised(program: ExportedProgram, source: Source) -> None:
    allocations = [node for node in program.graph.nodes if node.target in UNINITIALISED]
    if not allocations:
        return
    previous = torch.get_deterministic_debug_mode()
    # In this mode torch fills new memory with NaN.
    torch.set_deterministic_debug_mode("warn")
    try:
        outputs = source(_probes(source)[0])
    finally:
        torch.set_deterministic_debug_mode(previous)
    if outputs.isnan().any():
        raise UnsupportedModel(
            layer_name(allocations[0]), "the model reads uninitialised memory; use zeros instead of empty"
        )


def _require_independent_samples(source: Source) -> None:
    """Sharper than the replay: changing the other samples must not change one bit of a sample's output."""
    if source.batch == 1:
        return
    base, new_first, new_rest = map(source, _probes(source))
    if _differs(base[0], new_rest[0]).any() or _differs(base[1:], new_first[1:]).any():
        raise InputError(
            f"{source.name}: a sample's output depends on the rest of its batch, on chance or on earlier "
            "runs; remove what reorders or indexes axis 0, and any randomness or state"
        )


def _differs(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _mixing_layer(source: Source) -> str | None:
    """The first layer with an entry that depends on more than one sample."""
    if source.batch == 1:
        return None
    probes = _probes(source)
    try:
        module = source.graph_for(len(probes[0]))
        runs = [_Recorder(module).record(probe) for probe in probes]
    except Exception:  # noqa: BLE001 - the model is refused either way, only without a layer's name
        return None
    for node in runs[0]:
        tensors = zip(*(run[node] for run in runs), strict=True)
        if any((_differs(base, first) & _differs(base, rest)).any() for base, first, rest in tensors):
            return layer_name(node)
    return None


class _Recorder(fx.Interpreter):
    def record(self, x: Tensor) -> dict[fx.Node, list[Tensor]]:
        self.garbage_collect_values = False
        with torch.no_grad():
            self.run(x, enable_io_processing=False)
        return {node: leaves(value, Tensor) for node, value in self.env.items()}
