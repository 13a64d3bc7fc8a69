"""The floating-point type that a module runs on, and float32 stand-ins for 16-bit modules."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from certgsvd.core.graph.ops import Shape
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch.ports import OneToOne, failure, one_to_one

NARROW = (torch.float16, torch.bfloat16)


def stored_types(module: nn.Module) -> set[torch.dtype]:
    weights = [*module.parameters(), *module.buffers()]
    return {weight.dtype for weight in weights if weight.is_floating_point()}


def has_narrow(dtypes: Iterable[torch.dtype]) -> bool:
    return any(dtype in NARROW for dtype in dtypes)


def input_precision(
    model: nn.Module, ports: Ports, shape: Shape, example: torch.dtype = torch.float32
) -> torch.dtype:
    """The likeliest type that the model, as it is, runs on. Only a 16-bit `example` is taken as a hint."""
    stored = stored_types(model)
    narrow = [dtype for dtype in NARROW if dtype in stored]
    likeliest_first = [
        *([example] if example in NARROW else []),
        *(narrow if len(narrow) == len(stored) else []),
        *([] if stored == {torch.float64} else [torch.float32]),
        *narrow,
        *(stored & {torch.float64}),
    ]

    def runs(dtype: torch.dtype) -> bool:
        x = torch.zeros(1, *shape, dtype=dtype)
        return failure(one_to_one(model, ports, x), x) is None

    first, *others = dict.fromkeys(likeliest_first)
    return next(filter(runs, (first, *others)), first) if others else first


def widen(module: nn.Module, *weights: Tensor) -> torch.dtype:
    """Convert the module to float32, or to float64 if one of the weights is: that rounds none of them."""
    dtype = torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32
    (module.double if dtype == torch.float64 else module.float)()
    return dtype


class WithoutNarrowing(TorchFunctionMode):
    """Meanwhile, code that names a 16-bit type gets `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return self.dtype if isinstance(value, torch.dtype) and value in NARROW else value

        if func in (Tensor.half, Tensor.bfloat16):
            return args[0].to(self.dtype)
        return func(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})


class Widened(OneToOne):
    """For a 16-bit model whose weights have been widened: its casts are widened too."""

    def forward(self, x: Tensor) -> Tensor:
        with WithoutNarrowing(x.dtype):
            return super().forward(x)
