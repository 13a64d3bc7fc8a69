"""From an exported program to a replayed network."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.ops import Custom, Shape
from certgsvd.frontends import layers, pending
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.independence import first_mixing, require_independent_samples, trial_batches
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch.folding import UNINITIALISED, leaves
from certgsvd.frontends.pytorch.isolation import isolated, summary
from certgsvd.frontends.pytorch.lowering import input_nodes, lower
from certgsvd.frontends.pytorch.names import layer_name
from certgsvd.frontends.pytorch.observation import dtypes_of
from certgsvd.frontends.pytorch.ports import CPU
from certgsvd.frontends.pytorch.precision import NARROW
from certgsvd.frontends.replay import replay, replay_inputs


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
    device: torch.device = CPU

    @property
    def batch_shape(self) -> Shape:
        """Of the fewest samples, two or more, that fill its batches."""
        return (max(self.batch or 2, 2), *self.input_shape)

    def __call__(self, x: Tensor) -> Tensor:
        """The outputs, as (len(x), p), for any number of samples. 16-bit ones are widened exactly."""
        y = self._outputs(x).cpu()
        return y.float() if y.dtype in NARROW else y

    def dtypes(self) -> frozenset[torch.dtype]:
        """The floating-point types that it computes in."""
        return dtypes_of(self._outputs, torch.zeros(1, *self.input_shape, dtype=self.dtype))

    def _outputs(self, x: Tensor) -> Tensor:
        size = self.batch or len(x)
        filled = x[torch.arange(-(-len(x) // size) * size) % len(x)].to(self.device, self.dtype)
        try:
            with isolated():
                outputs = [leaves(self.forward(part), Tensor)[0] for part in filled.split(size)]
        except Exception as error:
            raise InputError(f"{self.name}: the model fails when it is run ({summary(error)})") from error
        if outputs[0].numel() % size:
            raise InputError(
                f"{self.name}: the model does not return one output for each sample, so it mixes the "
                "samples of a batch; remove the op that reduces or indexes axis 0"
            )
        return torch.cat([output.reshape(size, -1) for output in outputs])[: len(x)]


def lowered(
    program: ExportedProgram,
    source: Source,
    mean: Statistics,
    std: Statistics,
    ports: Ports,
    fixed_batch: int = 1,
    narrow: bool = False,
) -> Network:
    """A functional program as a network that is not yet checked. See `lower` for the last two arguments."""
    builder = Builder(source.input_shape)
    for sentence in ports.sentences():
        builder.assume(sentence)
    given = {
        **dict.fromkeys(input_nodes(program), layers.normalize_input(builder, mean, std)),
        **source.others,
    }
    graph = builder.finish(lower(program, builder, given, source.output, fixed_batch, narrow))
    pending.refuse_leftovers(graph)
    mean, std = layers.as_floats(mean), layers.as_floats(std)
    return Network(graph, normalizing(source, mean, std), source.name, mean, std, source.dtypes())


def normalizing(source: Source, mean: Statistics, std: Statistics) -> Callable[[Tensor], Tensor]:
    """x ↦ source((x − mean)/std). The input of a 16-bit model is rounded after that step."""
    center, divisor = layers.normalizing_constants(mean, std, source.input_shape)

    def original(x: Tensor) -> Tensor:
        x = x.to("cpu", torch.promote_types(source.dtype, torch.float32)).reshape(len(x), *source.input_shape)
        return source(x if mean is None and std is None else (x - center.to(x)) / divisor.to(x))

    return original


def require_agreement(network: Network, program: ExportedProgram, source: Source) -> None:
    """Refuse the network unless its source is one function of a sample, and the graph agrees with it."""
    _require_initialised(program, source)
    try:
        # A user's own layer may fail on a NaN.
        takes_nan = not any(isinstance(node.op, Custom) for node in network.graph.nodes)
        require_independent_samples(source.name, source, source.batch_shape, source.dtype, takes_nan)
        replay(network, _precision_of(program))
    except InputError as error:
        if (layer := _mixing_layer(source)) is None:
            raise
        raise UnsupportedModel(
            layer, "it mixes the samples of a batch; make it act on each sample alone, not along axis 0"
        ) from error


def require_narrow_agreement(network: Network, wide: Network) -> None:
    """Check a 16-bit model's network, given the checked one of its widened copy.

    Only the copy can be replayed sharply. The graphs differ where the model works out a constant at 16 bits,
    or from its type.
    """
    precision = coarsest(network.dtypes)
    x = replay_inputs(network.input_shape, precision)[0]
    if not torch.equal(network(x), wide(x)):
        replay(network, precision)


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _precision_of(program: ExportedProgram) -> torch.dtype:
    """float64 only for a program that holds nothing coarser."""
    tensors = leaves([node.meta.get("val") for node in program.graph.nodes], Tensor)
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return torch.float64 if dtypes == {torch.float64} else torch.float32


def _require_initialised(program: ExportedProgram, source: Source) -> None:
    allocations = [node for node in program.graph.nodes if node.target in UNINITIALISED]
    if not allocations:
        return
    previous = torch.get_deterministic_debug_mode()
    # In this mode torch fills new memory with NaN.
    torch.set_deterministic_debug_mode("warn")
    try:
        outputs = source(trial_batches(source.batch_shape, source.dtype)[0])
    finally:
        torch.set_deterministic_debug_mode(previous)
    if outputs.isnan().any():
        raise UnsupportedModel(
            layer_name(allocations[0]), "the model reads uninitialised memory; use zeros instead of empty"
        )


def _mixing_layer(source: Source) -> str | None:
    """The first layer with an entry that depends on more than one sample."""
    if source.batch == 1:
        return None
    try:
        module = source.graph_for(source.batch_shape[0])
        runs = [_Recorder(module).record(x) for x in trial_batches(source.batch_shape, source.dtype)]
    except Exception:  # noqa: BLE001 - the model is refused either way, only without a layer's name
        return None
    node = first_mixing(
        (node, base, new_first, new_rest)
        for node in runs[0]
        for base, new_first, new_rest in zip(*(run[node] for run in runs), strict=True)
    )
    return None if node is None else layer_name(node)


class _Recorder(fx.Interpreter):
    def record(self, x: Tensor) -> dict[fx.Node, list[Tensor]]:
        self.garbage_collect_values = False
        with torch.no_grad():
            self.run(x, enable_io_processing=False)
        return {node: leaves(value, Tensor) for node, value in self.env.items()}
