"""The wrappers of torch.compile, DataParallel and DistributedDataParallel, and what users add to them."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn.parallel import DistributedDataParallel

# Each kind of wrapper, with its name for the module that it holds.
CHILDREN: dict[type[nn.Module], str] = {
    OptimizedModule: "_orig_mod",
    nn.DataParallel: "module",
    DistributedDataParallel: "module",
}
CALLING_METHODS = ("forward", "__call__", "_call_impl")


def nested(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The module, then each one that it wraps, with the prefix of its layers' paths."""
    yield "", module
    if kind := _kind(module):
        name = CHILDREN[kind]
        yield from ((f"{name}.{path}", inner) for path, inner in nested(getattr(module, name)))


def innermost(module: nn.Module) -> nn.Module:
    return list(nested(module))[-1][1]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module without the outer wrappers that only pass a call on."""
    return next(inner for _, inner in nested(module) if not _only_passes_on(inner))


def direct_class(module: nn.Module) -> type[nn.Module]:
    """The class for a copy: a parallel wrapper's own `forward` then calls its module, on no other device."""
    kind, own = _kind(module), type(module)
    if kind in (None, OptimizedModule):
        return own
    direct = type(own.__name__, (kind,), {"forward": _call_module})
    # A subclass reaches it through super().
    return direct if own is kind else type(own.__name__, (own, direct), {})


def has_compiled_forward(module: nn.Module) -> bool:
    """Whether it is a wrapper of torch.compile, and still has the `forward` that torch gave it."""
    if not isinstance(module, OptimizedModule) or not inspect.isroutine(module.forward):
        return False
    # functools.wraps copies a function's attributes, but not its globals.
    is_torchs = getattr(module.forward, "__globals__", {}).get("__name__") == OptimizedModule.__module__
    target = inspect.unwrap(module.forward, stop=lambda found: isinstance(found, nn.Module))
    return is_torchs and getattr(target, "__self__", target) in (module._orig_mod, module)


def _call_module(self: Any, *inputs: Any, **keywords: Any) -> Any:
    return self.module(*inputs, **keywords)


def _kind(module: nn.Module) -> type[nn.Module] | None:
    """None also for a wrapper of a function, which is what compiling a module twice gives."""
    kinds = (kind for kind, name in CHILDREN.items() if isinstance(module, kind) and name in module._modules)
    return next(kinds, None)


def _only_passes_on(module: nn.Module) -> bool:
    if (kind := _kind(module)) is None or module._forward_hooks or module._forward_pre_hooks:
        return False
    replaced = set(vars(module)) - ({"forward"} if has_compiled_forward(module) else set())
    return not any(
        name in replaced or getattr(type(module), name) is not getattr(kind, name) for name in CALLING_METHODS
    )
