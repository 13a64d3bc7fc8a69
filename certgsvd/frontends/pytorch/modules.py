"""Exports a private copy of a module, and explains an export that fails."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from certgsvd.calls import public
from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.core.graph.network import Network
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.faults import raise_if_no_memory
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.ports import Ports, as_fixed
from certgsvd.frontends.pytorch.copies import preserved, private_copy
from certgsvd.frontends.pytorch.given import replayed_against, require_no_global_hooks
from certgsvd.frontends.pytorch.isolation import isolated, summary, untraced_random_state
from certgsvd.frontends.pytorch.lowering import CONTROL_FLOW, from_embeddings, functional
from certgsvd.frontends.pytorch.normalization import BATCH_STATISTICS, RANDOM
from certgsvd.frontends.pytorch.ports import OneToOne, failure, one_to_one
from certgsvd.frontends.pytorch.precision import Widened, has_narrow, input_precision, stored_types, widen
from certgsvd.frontends.pytorch.program import Source, lowered, require_agreement, require_narrow_agreement
from certgsvd.frontends.pytorch.settling import settle
from certgsvd.frontends.pytorch.stand_in import standing_in
from certgsvd.frontends.pytorch.wrappers import innermost, unwrapped
from certgsvd.frontends.recurrence import check_steps

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
LARGEST_TRIAL = 2**20
FAILS = "it fails on a batch of shape"
CAUSAL_HINTS = {nn.TransformerEncoder: "is_causal", nn.TransformerDecoder: "tgt_is_causal"}


@public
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

    `example_input` is a batch of any size, of which the shape is used, and the type if it has 16 bits.
    With `mean` and `std`, one value or one per channel, the network is x ↦ module((x − mean)/std).

    `input` names the argument of `forward` that is perturbed, or a layer, such as an embedding, whose
    output is. `fixed` gives the other arguments their values for a batch of one. `output` is a key, a
    field or a position in what the module returns, with dots between levels, as in "1.0".
    """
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
    ports = Ports(input, {name: as_fixed(name, value) for name, value in (fixed or {}).items()}, output)
    shape = Builder(tuple(example_input.shape[1:])).input.shape
    require_no_global_hooks()
    name = type(innermost(module)).__name__
    # A copy shares the functions of its hooks, which may reach the module itself.
    with isolated(), preserved(module), _doubting_the_batch_axis(module, example_input):
        model = private_copy(unwrapped(module))
        _require_fixed_function(model)
        settled = settle(model)
        dtype = input_precision(model, ports, shape, example_input.dtype)
        copy = one_to_one(model, ports, x := torch.zeros(1, *shape, dtype=dtype))
        if has_narrow([dtype, *stored_types(model)]):
            wide = private_copy(model)
            wide_x = x.to(widen(wide, *wide.parameters(), *wide.buffers()))
            checked = _checked(name, one_to_one(wide, ports, wide_x, Widened), wide_x, mean, std)[0]
            program, source = _exported(name, copy, x)
            network = lowered(program, source, mean, std, ports, narrow=True)
            require_narrow_agreement(network, checked)
        else:
            network, source = _checked(name, copy, x, mean, std)
    graph = replace(network.graph, assumptions=(*network.graph.assumptions, *settled))
    with isolated():
        return replayed_against(module, replace(network, graph=graph), copy, source)


@contextlib.contextmanager
def _doubting_the_batch_axis(module: nn.Module, example: Tensor) -> Iterator[None]:
    """Explains a refusal, if the module runs on the whole example as one sample and not as a batch."""
    try:
        yield
    except UnsupportedModel as refusal:
        if example.is_meta or example.numel() > LARGEST_TRIAL or FAILS not in str(refusal):
            raise
        if failure(private_copy(module), example[None].clone()):
            raise
        raise InputError(
            f"the example of shape {tuple(example.shape)} has no batch axis: the model fails on a batch of "
            f"{tuple(example.shape[1:])}, and runs on x[None]; pass that"
        ) from refusal


def _checked(
    name: str, module: OneToOne, x: Tensor, mean: Statistics, std: Statistics
) -> tuple[Network, Source]:
    program, source = _exported(name, module, x)
    network = lowered(program, source, mean, std, module.ports)
    require_agreement(network, program, source)
    return network, source


def _exported(name: str, module: OneToOne, x: Tensor) -> tuple[ExportedProgram, Source]:
    """x is a batch of one."""

    def exported(batch: int) -> ExportedProgram:
        return export(module, x.new_zeros(batch, *x.shape[1:]))

    program = exported(1)
    _require_no_untraced_draws(module, torch.zeros_like(x))
    batch = None if failure(module, x.new_zeros(2, *x.shape[1:])) is None else 1
    return program, Source(name, module, tuple(x.shape[1:]), x.dtype, batch, lambda n: exported(n).module())


@contextlib.contextmanager
def _exportable(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for path, layer in model.named_modules():
            if type(layer) in CAUSAL_HINTS:
                hooks.enter_context(layer.register_forward_pre_hook(_drop_causal_hint, with_kwargs=True))
            if isinstance(layer, nn.RNNBase):
                hooks.enter_context(layer.register_forward_pre_hook(partial(_limit_sequence, path)))
        yield


def _drop_causal_hint(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Without a hint torch branches on its mask's values, only to choose a faster kernel."""
    call, hint = inspect.signature(layer.forward).bind(*args, **kwargs), CAUSAL_HINTS[type(layer)]
    call.arguments[hint] = bool(call.arguments.get(hint))
    return call.args, call.kwargs


def _limit_sequence(path: str, layer: nn.RNNBase, args: tuple[Any, ...]) -> None:
    """The export goes through a recurrent layer step by step, so the lowering's refusal would come late."""
    if args and isinstance(x := args[0], Tensor):
        check_steps(path or type(layer).__name__, x.shape[int(layer.batch_first and x.ndim == 3)])


def _require_fixed_function(module: nn.Module) -> None:
    """The export would fail on some of these layers, with a message that hides the cause."""
    for path, layer in module.named_modules():
        if isinstance(layer, BATCH_NORMS) and (layer.training or layer.running_mean is None):
            raise UnsupportedModel(path or type(layer).__name__, BATCH_STATISTICS)
        if isinstance(layer, DROPOUTS) and layer.training and layer.p > 0:
            raise UnsupportedModel(path or type(layer).__name__, RANDOM)


def _require_no_untraced_draws(module: OneToOne, x: Tensor) -> None:
    before = untraced_random_state()
    failure(module, x)
    if untraced_random_state() != before:
        raise UnsupportedModel(type(module.model).__name__, RANDOM)


def export(module: OneToOne, x: Tensor) -> ExportedProgram:
    try:
        with _exportable(module.model), standing_in(module, x):
            return functional(torch.export.export(module, (x,), strict=False))
    except UnsupportedModel:
        raise
    except Exception as error:  # noqa: BLE001 - the model's own code may raise anything
        _explain(module, x, error)


def _explain(module: OneToOne, x: Tensor, error: Exception) -> NoReturn:
    raise_if_no_memory(error)
    # The export allocates nothing, but a run on a mistyped shape could.
    if (failed := failure(module, x) if x.numel() <= LARGEST_TRIAL else None) is not None:
        raise_if_no_memory(error := failed)
        problem = (
            f"{FAILS} {tuple(x.shape)} ({summary(error)}); check the input shape, "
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
    if failed is not None and isinstance(running[0], nn.Embedding) and "indices" in str(failed):
        problem = from_embeddings(paths[id(running[0])], running[0].embedding_dim)
    raise UnsupportedModel(paths[id(running[0])], problem) from error
