"""Any callable as a function from batches to rows of outputs, with its queries counted."""

import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from certgsvd.core.errors import CertgsvdError, InputError
from certgsvd.core.graph.domain import as_batch
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.ops import Shape
from certgsvd.core.rigor.machine import callers_device
from certgsvd.frontends.bare import BareModel
from certgsvd.frontends.pytorch.isolation import summary
from certgsvd.frontends.pytorch.modules import BATCH_NORMS, DROPOUTS

# One call to the model takes at most this many input entries.
CALL_ENTRIES = 2**18


class BlackBox:
    """Maps batches of samples, flat or not, to float64 rows on the CPU. `queries` counts the rows.

    A plain callable is given batches like `example`: arrays for an array, else tensors of its dtype and
    device. A module is given tensors like its weights.
    """

    def __init__(self, function: Any, example: Any) -> None:
        if not callable(function):
            raise InputError(f"a {type(function).__name__} cannot be called; pass a function or a model")
        self.function, self.queries = function, 0
        self.assumptions: tuple[str, ...] = ()
        self._convert: Callable[[Tensor], Any] = lambda x: x
        self._surroundings = nullcontext if isinstance(function, Network | BlackBox) else callers_device
        if isinstance(function, Network | BareModel):
            self.name, self.shape = function.name, function.input_shape
            self.assumptions = (function.graph if isinstance(function, Network) else function).assumptions
        else:
            self.name = getattr(function, "__name__", type(function).__name__)
            self.shape = _sample_shape(example)
            self._convert = _converter(function, example)
        self.rows_per_call = max(CALL_ENTRIES // math.prod(self.shape), 1)

    def samples(self, x: Any, what: str = "the data") -> Tensor:
        """Checked samples, as float64 on the CPU."""
        if not _sample_shape(x) or not len(x):
            raise InputError(f"{what} holds no samples")
        return as_batch(x, self.shape, what).detach().cpu()

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([self._call(part) for part in x.split(self.rows_per_call)])

    def finite(self, x: Tensor, numbers: Tensor) -> Tensor:
        """The outputs at the user's own samples, which have those numbers and where a NaN is an error."""
        outputs = self(x).detach()
        broken = numbers[~outputs.isfinite().all(1)]
        if len(broken):
            raise InputError(f"{self.name} returns a NaN or an infinity for sample {int(broken[0])}")
        return outputs

    def _call(self, x: Tensor) -> Tensor:
        self.queries += len(x)
        try:
            # Copies both ways, since the function may write to its input or reuse its output.
            inputs = self._convert(x.reshape(len(x), *self.shape).clone())
            with self._surroundings():
                outputs = self.function(inputs)
            outputs = outputs if isinstance(outputs, Tensor) else torch.tensor(np.array(outputs, dtype=float))
        except (CertgsvdError, MemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"{self.name} fails on a batch of shape {(len(x), *self.shape)} ({summary(error)}); it must "
                "take a batch like the data, tensor or array, and return one of numbers"
            ) from error
        if not outputs.ndim or len(outputs) != len(x) or not outputs.numel():
            raise InputError(
                f"{self.name} returns shape {tuple(outputs.shape)} for {len(x)} samples; "
                "it must return one row of outputs for each"
            )
        return outputs.to("cpu", torch.float64, copy=True).reshape(len(x), -1)


def _sample_shape(x: Any) -> Shape:
    try:
        shape = tuple(x.shape if isinstance(x, Tensor) else np.asarray(x, dtype=float).shape)
    except (TypeError, ValueError) as error:
        raise InputError("the data must be a tensor or an array of numbers") from error
    if len(shape) < 2 or not math.prod(shape[1:]):
        raise InputError(f"the data has shape {shape}; give a batch, with the samples along its first axis")
    return shape[1:]


def _converter(function: Any, example: Any) -> Callable[[Tensor], Any]:
    if isinstance(function, nn.Module):
        _require_eval_mode(function)
        weights = (
            w for w in itertools.chain(function.parameters(), function.buffers()) if w.is_floating_point()
        )
        example = next(weights, torch.as_tensor(example))
    if isinstance(example, Tensor):
        device, dtype = example.device, example.dtype if example.is_floating_point() else torch.float32
        return lambda x: x.to(device, dtype)
    stored = np.asarray(example).dtype
    return lambda x: x.detach().cpu().numpy().astype(stored if stored.kind == "f" else float, copy=False)


def _require_eval_mode(module: nn.Module) -> None:
    for path, layer in module.named_modules():
        if layer.training and isinstance(layer, BATCH_NORMS + DROPOUTS):
            raise InputError(f"layer '{path}' is in training mode; call .eval() on the model")
