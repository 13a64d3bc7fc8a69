"""The wrappers of torch.compile, DataParallel and DistributedDataParallel, and what users add to them."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

COMPILER = "torch._dynamo.eval_frame"
PARALLEL = (nn.DataParallel, DistributedDataParallel)
CALLING_METHODS = ("forward", "__call__", "_call_impl")


def nested(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The module, then each one that it wraps, with the prefix of its layers' paths."""
    yield "", module
    if kind := _kind(module):
        name = _child(kind)
        yield from ((f"{name}.{path}", inner) for path, inner in nested(getattr(module, name)))


def innermost(module: nn.Module) -> nn.Module:
    return list(nested(module))[-1][1]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module without the outer wrappers that only pass a call on."""
    return next(inner for _, inner in nested(module) if not _only_passes_on(inner))


def direct_class(module: nn.Module) -> type[nn.Module]:
    """The class for a copy: a parallel wrapper's own `forward` then calls its module, on no other device."""
    kind, own = _kind(module), type(module)
    if kind is None or kind not in PARALLEL:
        return own
    direct = type(own.__name__, (kind,), {"forward": _call_module})
    # A subclass reaches it through super().
    return direct if own is kind else type(own.__name__, (own, direct), {})


def has_compiled_forward(module: nn.Module) -> bool:
    """Whether it is a wrapper of torch.compile, and still has the `forward` that torch gave it."""
    if not isinstance(module, _compiled()) or not inspect.isroutine(module.forward):
        return False
    # functools.wraps copies a function's attributes, but not its globals.
    is_torchs = getattr(module.forward, "__globals__", {}).get("__name__") == COMPILER
    target = inspect.unwrap(module.forward, stop=lambda found: isinstance(found, nn.Module))
    return is_torchs and getattr(target, "__self__", target) in (module._orig_mod, module)


def _call_module(self: Any, *inputs: Any, **keywords: Any) -> Any:
    return self.module(*inputs, **keywords)


def _compiled() -> tuple[type[nn.Module], ...]:
    """torch.compile's wrapper. None exists before the compiler is imported, which takes a second."""
    return (sys.modules[COMPILER].OptimizedModule,) if COMPILER in sys.modules else ()


def _child(kind: type[nn.Module]) -> str:
    """The wrapper's name for the module that it holds."""
    return "module" if kind in PARALLEL else "_orig_mod"


def _kind(module: nn.Module) -> type[nn.Module] | None:
    """None also for a wrapper of a function, which is what compiling a module twice gives."""
    kinds = (kind for kind in (*_compiled(), *PARALLEL) if isinstance(module, kind))
    return next((kind for kind in kinds if _child(kind) in module._modules), None)


def _only_passes_on(module: nn.Module) -> bool:
    if (kind := _kind(module)) is None or module._forward_hooks or module._forward_pre_hooks:
        return False
    replaced = set(vars(module)) - ({"forward"} if has_compiled_forward(module) else set())
    return not any(
        name in replaced or getattr(type(module), name) is not getattr(kind, name) for name in CALLING_METHODS
    )
