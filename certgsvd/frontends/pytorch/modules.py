"""Exports a private copy of a module, and explains an export that fails."""

import bisect
import copy
import inspect
import traceback
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from certgsvd.errors import InputError, UnsupportedModel
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch.isolation import private_randomness, silence, summary, untraced_random_state
from certgsvd.frontends.pytorch.lowering import CONTROL_FLOW, from_embeddings, functional
from certgsvd.frontends.pytorch.normalization import BATCH_STATISTICS, RANDOM
from certgsvd.frontends.pytorch.ports import OneToOne
from certgsvd.frontends.pytorch.program import Source, precision_of, to_network
from certgsvd.frontends.pytorch.stand_in import standing_in
from certgsvd.frontends.recurrence import check_steps
from certgsvd.frontends.replay import replay
from certgsvd.graph.network import Network
from certgsvd.graph.ops import Shape
from certgsvd.rigor.machine import standard_settings

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
LARGEST_TRIAL = 2**20
CAUSAL_HINTS = {nn.TransformerEncoder: "is_causal", nn.TransformerDecoder: "tgt_is_causal"}


@standard_settings()
def trace(
    module: nn.Module,
    example_input: Tensor,
    *,
    mean: Statistics = None,
    std: Statistics = None,
    input: str | None = None,
    fixed: Mapping[str, Tensor] | None = None,
    output: str | None = None,
) -> Network:
    """The module as a network. Neither the module nor any global random generator is changed.

    `example_input` is a batch of any size, of which only the shape is used. With `mean` and `std`, one
    value or one per channel, the network is x ↦ module((x − mean)/std).

    `input` names the argument of `forward` that is perturbed, or a layer, such as an embedding, whose
    output is. `fixed` gives the other arguments their values for a batch of one. `output` is a key, a
    field or a position in what the module returns, with dots between levels, as in "1.0".
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"trace needs a torch.nn.Module, not a {type(module).__name__}")
    if not isinstance(example_input, Tensor) or example_input.ndim < 2:
        raise InputError(
            "the example input must be one floating-point tensor with a batch axis first, such as "
            "torch.zeros(1, 3, 32, 32); give any other input its value in `fixed`"
        )
    if not example_input.is_floating_point():
        raise InputError(
            "the example input must be floating-point, with a batch axis first: integers such as token ids "
            "cannot be perturbed. Certify from the embeddings on, with trace(model, embeddings, "
            'input="EMBEDDING_LAYER", fixed={"ARGUMENT": ids})'
        )
    ports = Ports(input, {name: torch.as_tensor(value) for name, value in (fixed or {}).items()}, output)
    shape = Builder(tuple(example_input.shape[1:])).input.shape
    with private_randomness(), silence():
        model = _private_copy(unwrapped(module))
        _require_fixed_function(model)
        dtype = input_precision(model, ports, shape)
        _drop_causal_hints(model)
        _limit_sequences(model)
        module = one_to_one(model, ports, torch.zeros(1, *shape, dtype=dtype))

        def exported(batch: int) -> ExportedProgram:
            return _export(module, torch.zeros(batch, *shape, dtype=dtype))

        program = exported(1)
        _require_no_untraced_draws(module, torch.zeros(1, *shape, dtype=dtype))
        batch = None if _failure(module, torch.zeros(2, *shape, dtype=dtype)) is None else 1
        source = Source(type(model).__name__, module, shape, dtype, batch, lambda n: exported(n).module())
        network = to_network(program, source, mean, std, ports=ports)
        _require_same_in_eval_mode(model, network, precision_of(program))
    return network


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside DataParallel, DistributedDataParallel and torch.compile."""
    children = dict(module.named_children())
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(children["_orig_mod"]) if list(children) == ["_orig_mod"] else module


def input_precision(model: nn.Module, ports: Ports, shape: Shape) -> torch.dtype:
    """The type to run the model on, after widening it where needed.

    A float32 model with some float64 weights stays as it is: a default eps goes by the input's type.
    """
    weights = [*model.parameters(), *model.buffers()]
    if {weight.dtype for weight in weights if weight.is_floating_point()} == {torch.float32, torch.float64}:
        x = torch.zeros(1, *shape, dtype=torch.float32)
        if _failure(one_to_one(model, ports, x), x) is None:
            return torch.float32
    return widen(model, *weights)


def widen(module: nn.Module, *weights: Tensor) -> torch.dtype:
    """Convert the module to float32, or to float64 if one of the weights is: that rounds none of them."""
    dtype = torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32
    (module.double if dtype == torch.float64 else module.float)()
    return dtype


def _private_copy(module: nn.Module) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            "a TorchScript module cannot be traced; pass the Python module, or export it to ONNX"
        )
    # Pruning and the older weight_norm keep computed tensors as attributes, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, computed).cpu().requires_grad_(False)
    except Exception as error:
        raise InputError(
            f"{type(module).__name__} cannot be copied to the CPU ({summary(error)}); give every layer its "
            "weights, and remove attributes that copy.deepcopy refuses"
        ) from error


def one_to_one(model: nn.Module, ports: Ports, x: Tensor) -> OneToOne:
    """People save a fixed input with its batch axis or without: only the model can tell which."""
    module = OneToOne(model, ports, x.dtype)
    batched = {name: value if value.shape[:1] == (1,) else value[None] for name, value in ports.fixed.items()}
    if not batched or _failure(module, x) is None:
        return module
    other = OneToOne(model, Ports(ports.input, batched, ports.output), x.dtype)
    return other if isinstance(_failure(other, x), InputError | None) else module


def _drop_causal_hints(model: nn.Module) -> None:
    """Without a hint torch branches on its mask's values, only to choose a faster kernel."""

    def hinted(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, hint = inspect.signature(layer.forward).bind(*args, **kwargs), CAUSAL_HINTS[type(layer)]
        call.arguments[hint] = bool(call.arguments.get(hint))
        return call.args, call.kwargs

    for layer in model.modules():
        if type(layer) in CAUSAL_HINTS:
            layer.register_forward_pre_hook(hinted, with_kwargs=True)


def _limit_sequences(model: nn.Module) -> None:
    """The export goes through a recurrent layer step by step, so the lowering's refusal would come late."""

    def check(path: str, layer: nn.RNNBase, args: tuple[Any, ...]) -> None:
        if args and isinstance(x := args[0], Tensor):
            check_steps(path or type(layer).__name__, x.shape[int(layer.batch_first and x.ndim == 3)])

    for path, layer in model.named_modules():
        if isinstance(layer, nn.RNNBase):
            layer.register_forward_pre_hook(partial(check, path))


def _require_fixed_function(module: nn.Module) -> None:
    """The export would fail on some of these layers, with a message that hides the cause."""
    for path, layer in module.named_modules():
        if isinstance(layer, BATCH_NORMS) and (layer.training or layer.running_mean is None):
            raise UnsupportedModel(path or type(layer).__name__, BATCH_STATISTICS)
        if isinstance(layer, DROPOUTS) and layer.training and layer.p > 0:
            raise UnsupportedModel(path or type(layer).__name__, RANDOM)


def _require_no_untraced_draws(module: OneToOne, x: Tensor) -> None:
    before = untraced_random_state()
    _failure(module, x)
    if untraced_random_state() != before:
        raise UnsupportedModel(type(module.model).__name__, RANDOM)


def _require_same_in_eval_mode(module: nn.Module, network: Network, precision: torch.dtype) -> None:
    """Switch the layers to eval mode; if that changes the function, name the first one that does."""
    training = [(path, layer) for path, layer in module.named_modules() if layer.training]

    def agrees_after(count: int) -> bool:
        for position, (_, layer) in enumerate(training):
            layer.training = position >= count
        try:
            replay(network, precision)
        except InputError:
            return False
        return True

    if training and not agrees_after(len(training)):
        path, layer = training[
            bisect.bisect(range(1, len(training)), False, key=lambda n: not agrees_after(n))
        ]
        raise UnsupportedModel(
            path or type(layer).__name__, "training mode changes its function; call .eval() on the model"
        )


def _export(module: OneToOne, x: Tensor) -> ExportedProgram:
    try:
        with standing_in(module, x):
            return functional(torch.export.export(module, (x,), strict=False))
    except UnsupportedModel:
        raise
    except Exception as error:  # noqa: BLE001 - the model's own code may raise anything
        _explain(module, x, error)


def _failure(module: nn.Module, x: Tensor) -> Exception | None:
    try:
        module(x)
    except Exception as error:  # noqa: BLE001 - as above
        return error
    return None


def _explain(module: OneToOne, x: Tensor, error: Exception) -> NoReturn:
    # The export allocates nothing, but a run on a mistyped shape could.
    if (failure := _failure(module, x) if x.numel() <= LARGEST_TRIAL else None) is not None:
        error = failure
        problem = (
            f"it fails on a batch of shape {tuple(x.shape)} ({summary(error)}); check the input shape, "
            "any --fix, and that the model takes a batch of any size"
        )
    elif isinstance(error, GuardOnDataDependentSymNode):
        problem = CONTROL_FLOW
    else:
        problem = (
            f"torch.export cannot trace it ({summary(error)}); "
            "check the input shape, and write it with plain torch ops, without .data or NumPy"
        )
    paths = {id(layer): path for path, layer in module.model.named_modules()}
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    running = [owner for owner in reversed(owners) if paths.get(id(owner))]
    if not running:
        raise UnsupportedModel(type(module.model).__name__, problem) from error
    if failure is not None and isinstance(running[0], nn.Embedding) and "indices" in str(failure):
        problem = from_embeddings(paths[id(running[0])], running[0].embedding_dim)
    raise UnsupportedModel(paths[id(running[0])], problem) from error
