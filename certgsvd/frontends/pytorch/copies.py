"""Copies a module without losing anything, and puts one back as it was after it has run."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from certgsvd.core.errors import InputError
from certgsvd.frontends.pytorch.isolation import summary
from certgsvd.frontends.pytorch.wrappers import direct_class, has_compiled_forward

# Where every module keeps its weights, layers and hooks.
REGISTRIES = frozenset(vars(nn.Module()))


def private_copy(module: nn.Module) -> nn.Module:
    """A copy on the CPU, in which wrappers neither compile nor use other devices.

    A layer's __getstate__ and __deepcopy__ are passed over, since they may drop hooks or attributes.
    """
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            "a TorchScript module cannot be traced; pass the Python module, or export it to ONNX"
        )
    layers = [layer for layer in module.modules() if not isinstance(layer, torch.jit.ScriptModule)]
    copies: dict[int, Any] = {id(layer): object.__new__(direct_class(layer)) for layer in layers}
    # Pruning and the older weight_norm keep computed tensors as attributes, which deepcopy refuses.
    copies |= {
        id(value): value.detach().clone()
        for layer in layers
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        for layer in layers:
            own = vars(copies[id(layer)])
            own.update({name: _copied(name, value, copies) for name, value in vars(layer).items()})
            # Both of torch's ways to compile leave a function that calls the original.
            own.pop("_compiled_call_impl", None)
            if has_compiled_forward(layer):
                own["forward"] = copies[id(layer._orig_mod)].__call__
        return copies[id(module)].cpu().requires_grad_(False)
    except Exception as error:
        raise InputError(
            f"{type(module).__name__} cannot be copied to the CPU ({summary(error)}); give every layer its "
            "weights, and remove hooks that copy.deepcopy refuses"
        ) from error


def _copied(name: str, value: Any, copies: dict[int, Any]) -> Any:
    """An attribute that cannot be copied, such as a lock or a process group, is shared."""
    count = len(copies)
    try:
        return copy.deepcopy(value, copies)
    except Exception:
        if name in REGISTRIES:
            raise
        while len(copies) > count:
            copies.popitem()
        return value


@contextlib.contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Afterwards the module has its modes, attributes and weights back, whatever its code did to them."""
    steps = list(_undoing(module, set()))
    try:
        yield
    finally:
        for step in steps:
            step()


def _undoing(value: Any, seen: set[int], in_layer: bool = True) -> Iterator[Callable[[], Any]]:
    """Steps that restore the value. Of objects other than layers, only those that a layer holds count."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not (value.is_meta or nn.parameter.is_lazy(value)):
            yield partial(_restore_tensor, value, value.data, value.data.clone())
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and not isinstance(value, np.memmap):
            yield partial(np.copyto, value, value.copy())
    elif isinstance(value, torch.Generator):
        yield partial(value.set_state, value.get_state())
    elif isinstance(value, dict | list | set | tuple):
        if not isinstance(value, tuple):
            yield partial(_restore_container, value, _entries(value))
        for entry in list(value.values() if isinstance(value, dict) else value):
            yield from _undoing(entry, seen, in_layer)
    elif isinstance(value, nn.Module):
        yield from _undoing(vars(value), seen)
    elif in_layer and hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
        yield from _undoing(vars(value), seen, in_layer=False)


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    if (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape):
        tensor.data = data
    if not torch.equal(data, values):
        with torch.inference_mode(data.is_inference()):
            data.copy_(values)


def _entries(container: Any) -> list[Any]:
    return (
        [part for item in container.items() for part in item] if isinstance(container, dict) else [*container]
    )


def _restore_container(container: Any, entries: list[Any]) -> None:
    if list(map(id, _entries(container))) == list(map(id, entries)):
        return
    container.clear()
    if isinstance(container, list):
        container.extend(entries)
    else:
        container.update(
            entries if isinstance(container, set) else dict(zip(entries[::2], entries[1::2], strict=True))
        )
