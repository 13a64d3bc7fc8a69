"""Runs a module that is not imported, on batches of any size."""

from dataclasses import replace

import torch
from torch import fx, nn

from certgsvd.core.errors import InputError
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch.isolation import isolated
from certgsvd.frontends.pytorch.ports import one_to_one
from certgsvd.frontends.pytorch.precision import input_precision
from certgsvd.frontends.pytorch.program import Source
from certgsvd.frontends.pytorch.wrappers import unwrapped


def one_at_a_time(model: nn.Module, name: str, shape: Shape, ports: Ports) -> Source:
    """The module itself, which is moved to the CPU, in its own precision."""
    model = unwrapped(model).cpu()
    for layer in model.modules():
        if isinstance(layer, nn.DataParallel):
            layer.device_ids = []
    with isolated():
        dtype = input_precision(model, ports, shape)
        module = one_to_one(model, ports, torch.rand(1, *shape, dtype=dtype))
    return Source(name, module, shape, dtype, 1, lambda _: fx.symbolic_trace(module))


def batched_if_possible(source: Source) -> Source:
    """Untraceable code is often written for one sample, or mixes those of a batch."""
    pair = torch.rand(source.batch_shape, generator=torch.Generator().manual_seed(0))
    alone, batched = source(pair), replace(source, batch=None)
    try:
        together = batched(pair)
    except InputError:
        return source
    noise = 1e-4 * float(alone.nan_to_num(0, 0, 0).abs().max())
    same = together.shape == alone.shape and torch.allclose(together, alone, 1e-3, noise, equal_nan=True)
    return batched if same else source
