"""A CUDA device simulated on the CPU. It refuses what CUDA refuses, and records what is slow or unsafe there.

Importing this registers a backend with torch for good, so it belongs in a process of its own. To Python
the tensors are on "cuda". To torch's C++, which would want a driver for that, they are on the backend.
"""

import contextlib
import math
import sys
from collections import Counter, defaultdict
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
BACKEND = torch.device("simulated", 0)

# Ops are named without the underscore of their in-place form.
TRANSFERS = {"copy", "_to_copy"}
INDEXING = {"index", "index_put", "_index_put_impl"}
FLOATS_ONLY = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "convolution"}
# The host waits for these, to read a value or to learn the shape of the result.
WAITS = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim",
    "_linalg_check_errors", "_linalg_eigh", "_linalg_svd",
}  # fmt: skip
# From the documentation of torch.use_deterministic_algorithms: what it repairs, and what it cannot.
UNORDERED_BY_DEFAULT = {"index_add", "scatter_add", "scatter_reduce", "cumsum", "index_copy"}
UNORDERED_ALWAYS = {
    "put", "index_reduce", "histc", "avg_pool3d_backward", "_adaptive_avg_pool2d_backward",
    "adaptive_max_pool2d_backward", "upsample_bilinear2d_backward", "reflection_pad2d_backward",
}  # fmt: skip


class DeviceTensor(torch.Tensor):
    """Holds its entries in the CPU tensor `entries`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda = torch.device("cuda", 0), True

    def __new__(cls, entries):
        layout = entries.shape, entries.stride(), entries.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=entries.dtype, device=BACKEND)
        torch._C._set_conj(tensor, entries.is_conj())
        torch._C._set_neg(tensor, entries.is_neg())
        tensor.entries = entries
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _execute(op, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.entries})"

    def tolist(self):
        return self.detach().cpu().tolist()


def _name(op):
    return op.overloadpacket.__name__.removesuffix("_")


def _mapped(change, value):
    """With every tensor changed. torch's pytrees would double the time of a run."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, part) for part in value])
    if isinstance(value, dict):
        return {key: _mapped(change, part) for key, part in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value


def _on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor)


def _ends_on_host(op, args, kwargs):
    return _on_host(args[0]) if _name(op) == "copy" else kwargs.get("device", BACKEND) == torch.device("cpu")


def _execute(op, args, kwargs):
    options = kwargs | {"device": torch.device("cpu")} if kwargs.get("device") else kwargs
    plain_args, plain_options = _mapped(lambda tensor: getattr(tensor, "entries", tensor), (args, options))
    # Dispatch has switched off the keys that resolve lazy conjugates and negations.
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Negative, False),
    ):
        result = op(*plain_args, **plain_options)
    if _ends_on_host(op, args, kwargs):
        return result
    if torch.Tag.inplace_view in op.tags:
        with torch._C._DisableTorchDispatch():
            torch.Tensor.as_strided_(args[0], result.shape, result.stride(), result.storage_offset())
    if op._schema.is_mutable and torch.is_tensor(result):
        return kwargs.get("out", args[0])
    return _mapped(DeviceTensor, result)


class Kernels(TorchDispatchMode):
    """Runs each op. `events[kind]` counts the places in certgsvd where that kind of thing happened."""

    def __init__(self):
        super().__init__()
        self.events = defaultdict(Counter)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, tensors = kwargs or {}, []
        _mapped(tensors.append, (args, kwargs))
        target = kwargs.get("device")
        if all(map(_on_host, tensors)) and (target is None or target.type != BACKEND.type):
            if _is_device_generator(kwargs.get("generator")):
                raise RuntimeError(f"{op} got a CUDA generator for a CPU tensor")
            return op(*args, **kwargs)
        _refuse(op, args, kwargs, tensors)
        for kind in ("kernel", *_remarks(op, args, kwargs, tensors)):
            self.events[kind][_place()] += 1
        return _execute(op, args, kwargs)


def _refuse(op, args, kwargs, tensors):
    name, strays = _name(op), [tensor for tensor in tensors if _on_host(tensor)]
    if name in TRANSFERS or name.startswith("new_") or name.endswith("_like"):
        strays = []
    elif name in INDEXING and not _on_host(args[0]):
        strays = [values for values in args[2:3] if _on_host(values) and values.ndim]
    elif torch.Tag.pointwise in op.tags or name in ("fill", "masked_fill"):
        written = args[0] if op._schema.is_mutable else None
        strays = [tensor for tensor in strays if tensor.ndim or tensor is written]
    if strays:
        raise RuntimeError(f"{op} expected all tensors to be on the same device, but found cuda:0 and cpu")
    if kwargs.get("generator") is not None and not _is_device_generator(kwargs["generator"]):
        raise RuntimeError(f"{op} got a CPU generator for a CUDA tensor")
    if name in FLOATS_ONLY and not _is_inexact(tensors[0]):
        raise RuntimeError(f"{op} is not implemented on CUDA for {tensors[0].dtype}")
    if name.startswith("_fused_adam") and any(map(_layouts_differ, *args[:4])):
        raise RuntimeError(f"{op} needs parameters, gradients and moments of one layout")


def _remarks(op, args, kwargs, tensors):
    name = _name(op)
    masked = name in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    if name in WAITS or masked or _ends_on_host(op, args, kwargs):
        yield "round trip"
    elif name in TRANSFERS | INDEXING and any(map(_on_host, tensors)):
        yield "upload"
    unordered = set() if torch.are_deterministic_algorithms_enabled() else UNORDERED_BY_DEFAULT
    if name in unordered | UNORDERED_ALWAYS and _is_inexact(tensors[0]):
        yield "atomic add"
    if name.startswith("convolution"):
        yield "library convolution"
    if name in ("div", "mean") and tensors[0].dtype in (torch.float64, torch.complex128):
        divisor = args[1] if name == "div" else _averaged(*args)
        if not isinstance(divisor, DeviceTensor) and abs(math.frexp(divisor)[0]) != 0.5:
            yield "reciprocal"


def _averaged(tensor, axes=None, keepdim=False):
    return math.prod(tensor.shape[axis] for axis in axes) if axes else tensor.numel()


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def _layouts_differ(*tensors):
    steps = {tuple(step for step, size in zip(t.stride(), t.shape, strict=True) if size > 1) for t in tensors}
    return len(steps) > 1


def _place():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("certgsvd."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "elsewhere"


class Redirect(TorchFunctionMode):
    """Sends "cuda" to the backend, and routes through `Kernels` the uploads that torch makes below it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: _redirected(value) for key, value in (kwargs or {}).items()}
        if function is torch.Tensor.to:
            return function(*map(_redirected, args), **kwargs)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == BACKEND:
            return function(*args, dtype=kwargs.get("dtype")).to(BACKEND)
        if not args or not isinstance(args[0], DeviceTensor):
            return function(*args, **kwargs)
        if function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(BACKEND)
        if function is torch.Tensor.__getitem__:
            return function(args[0], _index(args[1]))
        if function is torch.Tensor.__setitem__:
            tensor, index, value = args
            return function(
                tensor, _index(index), value if torch.is_tensor(value) else tensor.new_full((), value)
            )
        return function(*args, **kwargs)


def _redirected(value):
    return BACKEND if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _index(index):
    if isinstance(index, tuple):
        return tuple(map(_index, index))
    return torch.tensor(index, dtype=None if index else torch.int64) if isinstance(index, list) else index


class Generator(torch.Generator):
    """A CPU generator that remembers whether it was asked for on the device."""

    for_device = {}  # noqa: RUF012

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        if torch.device(device).type == "cuda":
            self.for_device[self._cdata] = self


def _is_device_generator(generator):
    return generator is not None and generator._cdata in Generator.for_device


def _is_available():
    # torch's own code would go on to call the driver.
    return not sys._getframe(1).f_globals["__name__"].startswith("torch.")


@contextlib.contextmanager
def simulated_cuda():
    """Within this, torch has a CUDA device. Yields `Kernels.events`."""
    with (
        mock.patch("torch.cuda.is_available", _is_available),
        mock.patch("torch.Generator", Generator),
        # Assigning to a parameter's `data`, as `Module.to` does otherwise, would leave its entries behind.
        mock.patch("torch.__future__._overwrite_module_params_on_conversion", True),
        # The modes belong to this thread.
        torch.autograd.set_multithreading_enabled(False),
        Redirect(),
        Kernels() as kernels,
    ):
        yield kernels.events
