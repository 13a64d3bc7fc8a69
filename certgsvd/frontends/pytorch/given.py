"""Checks a network against the very module that the user gave. All else runs on copies of it."""

import bisect
import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.core.graph.network import Network
from certgsvd.frontends.pytorch.copies import preserved
from certgsvd.frontends.pytorch.ports import OneToOne
from certgsvd.frontends.pytorch.precision import has_narrow
from certgsvd.frontends.pytorch.program import Source, coarsest, normalizing
from certgsvd.frontends.pytorch.wrappers import unwrapped
from certgsvd.frontends.replay import replay, replay_inputs


def require_no_global_hooks() -> None:
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        raise InputError(
            "a global forward hook is registered (register_module_forward_hook or its pre-hook), and would "
            "also run on the modules that the import adds; remove it, or register it on the model's layers"
        )


def replayed_against(module: nn.Module, network: Network, copy: OneToOne, source: Source) -> Network:
    """The network of the copy, if the module computes it too, both as it is and in eval mode."""
    device = next((weight.device for weight in (*module.parameters(), *module.buffers())), source.device)
    given = replace(source, forward=OneToOne(module, copy.ports, source.dtype, device), device=device)
    run = normalizing(given, network.mean, network.std)
    # A GPU's products may round as coarsely as float16.
    precision = coarsest(network.dtypes | ({torch.float16} if device.type != "cpu" else set()))
    x = replay_inputs(network.input_shape, precision)[0]
    expected = network.original(x)

    def agrees_after(change: Callable[[], object]) -> bool:
        with preserved(module), torch.no_grad():
            _keep_to_this_process(module)
            change()
            try:
                if _nearly_equal(run(x), expected, precision if device.type == "cpu" else torch.float32):
                    return True
                # At 16 bits a replay is far less sharp than comparing two runs on one device.
                if has_narrow(network.dtypes) and device.type == "cpu":
                    return False
                replay(replace(network, original=run), precision)
            except InputError:
                return False
            return True

    if not agrees_after(lambda: None):
        raise UnsupportedModel(
            network.name,
            "it computes another function than a copy of it does, so a hook, a replaced forward or an "
            "attribute acts on this one object only; write that step into a module's forward",
        )
    _require_same_in_eval_mode(module, agrees_after)
    if device.type == "cpu":
        return network
    # An autocast for the module's device does nothing on the CPU.
    with preserved(module):
        _keep_to_this_process(module)
        return replace(network, dtypes=network.dtypes | given.dtypes())


def _nearly_equal(y: torch.Tensor, expected: torch.Tensor, precision: torch.dtype) -> bool:
    tolerance = 2 * torch.finfo(precision).eps * expected.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    return y.shape == expected.shape and bool(
        (
            y.double().isclose(expected.double(), 0, 0, equal_nan=True) | ((y - expected).abs() <= tolerance)
        ).all()
    )


def _keep_to_this_process(module: nn.Module) -> None:
    """DistributedDataParallel would wait for the other processes, to share its buffers."""
    for layer in module.modules():
        if isinstance(layer, nn.parallel.DistributedDataParallel):
            layer.require_forward_param_sync = False


def _require_same_in_eval_mode(
    module: nn.Module, agrees_after: Callable[[Callable[[], object]], bool]
) -> None:
    """If eval mode changes the function, name the first layer that does so."""
    training = [(path, layer) for path, layer in unwrapped(module).named_modules() if layer.training]

    def switch(count: int) -> None:
        for _, layer in training[:count]:
            layer.training = False

    def evaluate() -> None:
        # The module of an exported program has no modes, and says so.
        with contextlib.suppress(NotImplementedError):
            module.eval()

    if not any(layer.training for layer in module.modules()):
        return
    if not agrees_after(partial(switch, len(training))):
        first = bisect.bisect(
            range(1, len(training)), False, key=lambda n: not agrees_after(partial(switch, n))
        )
        path, layer = training[first]
    elif not agrees_after(evaluate):
        overriding = (
            (path, layer)
            for path, layer in training
            if type(layer).train is not nn.Module.train or type(layer).eval is not nn.Module.eval
        )
        path, layer = next(overriding, ("", module))
    else:
        return
    raise UnsupportedModel(
        path or type(layer).__name__, "training mode changes its function; call .eval() on the model"
    )
