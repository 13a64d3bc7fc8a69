"""What auto_LiRPA 0.3 needs to run on today's torch and numpy.

Only auto_LiRPA's own classes stay changed. Every change to torch, numpy, logging or the warning
filters, ours or its, ends with the `with` block that made it.
"""

import contextlib
import functools
import importlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from certgsvd.core.errors import InputError

VERSION = "0.3"
# It pins torch below 1.13, so pip must not see its requirements.
INSTALL_COMMAND = (
    f"pip install --no-deps auto_LiRPA=={VERSION} && pip install appdirs tqdm setuptools packaging"
)


@functools.cache
def load() -> ModuleType:
    """The auto_LiRPA package, adapted. Call into it only within `contained` or `tracing`."""
    # It imports torch's extension builder, which logs a complaint on a machine without CUDA.
    silenced = mock.patch.object(logging.getLogger("torch.utils.cpp_extension"), "disabled", True)
    try:
        with contained(), _removed_names(), silenced:
            package = importlib.import_module("auto_LiRPA")
    except ModuleNotFoundError as error:
        raise InputError(f"this engine needs {error.name}; install it with: {INSTALL_COMMAND}") from error
    if package.__version__ != VERSION:
        raise InputError(
            f"this engine needs auto_LiRPA {VERSION}, not {package.__version__}; "
            f"install it with: {INSTALL_COMMAND}"
        )
    bounded, relu = package.BoundedModule, package.operators.BoundRelu
    bounded._named_members = _accepting_remove_duplicate(bounded._named_members)
    relu._relu_mask_alpha = staticmethod(_with_gradient_at_ends(relu._relu_mask_alpha))
    return package


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Drop auto_LiRPA's prints and warnings, and keep its global settings from outlasting the block."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(record=True, action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        # logging.basicConfig leaves alone a root logger that has a handler.
        placeholder = logging.NullHandler()
        logging.root.addHandler(placeholder)
        stack.callback(logging.root.removeHandler, placeholder)
        for switch in (torch._C._jit_set_profiling_executor, torch._C._jit_set_profiling_mode):
            stack.callback(switch, switch(False))
        yield


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """For building a BoundedModule, which runs the insides of torch's TorchScript ONNX exporter."""
    with contained(), mock.patch.object(torch._C.Node, "__getitem__", _attribute, create=True):
        previous = _exporter_settings().export_onnx_opset_version
        try:
            yield
        finally:
            _set_opset_version(previous)


@contextlib.contextmanager
def _removed_names() -> Iterator[None]:
    """Two names that auto_LiRPA imports, and that numpy and torch have dropped."""
    stand_in = ModuleType("numpy.lib.arraysetops")
    vars(stand_in)["isin"] = np.isin
    sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        with mock.patch("torch.onnx.symbolic_helper._set_opset_version", _set_opset_version, create=True):
            yield
    finally:
        if sys.modules[stand_in.__name__] is stand_in:
            del sys.modules[stand_in.__name__]


def _exporter_settings() -> Any:
    return importlib.import_module("torch.onnx._internal.torchscript_exporter._globals").GLOBALS


def _set_opset_version(version: int) -> None:
    _exporter_settings().export_onnx_opset_version = version


def _attribute(node: Any, name: str) -> Any:
    return getattr(node, node.kindOf(name))(name)


def _accepting_remove_duplicate(named_members: Callable[..., Any]) -> Callable[..., Any]:
    def accepting(*arguments: Any, remove_duplicate: bool = True, **options: Any) -> Any:
        return named_members(*arguments, **options)

    return accepting


def _with_gradient_at_ends(mask_slopes: Callable[..., Any]) -> Callable[..., Any]:
    """ReLU slopes start at 0 or 1, where torch's clamp has no gradient, so they would never move."""

    def masked(lower: Tensor, upper: Tensor, *slopes: Tensor | None) -> tuple[Any, ...]:
        *clamped, all_zero = mask_slopes(lower, upper, *slopes)
        unstable = (lower < 0) & (upper > 0)
        movable = [
            None if slope is None else value.detach() + (slope - slope.detach()) * unstable
            for value, slope in zip(clamped, slopes, strict=True)
        ]
        return (*movable, all_zero)

    return masked
