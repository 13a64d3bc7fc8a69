"""Watches the ops of one run, to see which types it computes in and which constants it reads."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from certgsvd.frontends.pytorch.folding import leaves

Run = Callable[[Tensor], Tensor]


def dtypes_of(run: Run, x: Tensor) -> frozenset[torch.dtype]:
    """The floating-point types of x and of all that the run computes from it."""
    reached, dtypes = {_memory(x): x}, {x.dtype}

    def note(op: Any, arguments: Any, results: list[Tensor]) -> None:
        if any(_memory(tensor) in reached for tensor in leaves(arguments, Tensor)):
            reached.update({_memory(tensor): tensor for tensor in results})
            dtypes.update(tensor.dtype for tensor in results if tensor.is_floating_point())

    with torch.no_grad(), _Watching(note):
        run(x)
    return frozenset(dtypes)


def fingerprint(run: Run, x: Tensor) -> bytes:
    """A hash of the run's ops, of each number and stored tensor that they read, and of its result."""
    made: dict[int, Tensor] = {}
    found = hashlib.sha256()

    def note(op: Any, arguments: Any, results: list[Tensor]) -> None:
        found.update(repr((op, leaves(arguments, (int, float)))).encode())
        for tensor in leaves(arguments, Tensor):
            if _memory(tensor) not in made:
                found.update(_content(tensor))
        made.update({_memory(tensor): tensor for tensor in results})

    with torch.no_grad(), _Watching(note):
        y = run(x)
    found.update(_content(y))
    return found.digest()


class _Watching(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, note: Callable[[Any, Any, list[Tensor]], None]) -> None:
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note(func, (args, kwargs or {}), leaves(result, Tensor))
        return result


def _memory(tensor: Tensor) -> int:
    """The same for a tensor and its views, for as long as the tensor is kept."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _content(tensor: Tensor) -> memoryview:
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = plain.cpu().resolve_conj().resolve_neg().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data
