"""The models and domains that the public calls take, as networks and Domains."""

import numbers
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from certgsvd.calls import ARRAYS
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends.units import require_unclipped, require_unnormalized

Model = Network | nn.Module | str | Path
Inputs = Domain | tuple[Any, Any] | None


def as_network(model: Model, example: Tensor | None = None, shape: Shape | None = None) -> Network:
    """A module is traced, and a name is loaded.

    `example` is a batch of inputs. Without one, a module takes samples of the `shape`.
    """
    given = None if example is None else torch.as_tensor(example)
    if isinstance(model, str | os.PathLike):
        from certgsvd.frontends.load import load

        return load(model, input_shape=None if given is None else given.shape[1:])
    if isinstance(model, Network):
        if given is not None and given.shape[1:] != model.input_shape:
            raise InputError(
                f"the example has shape {tuple(given.shape)}, but {model.name} takes batches of "
                f"{model.input_shape}; leave it out, since only a module needs one"
            )
        return model
    from certgsvd.frontends.pytorch.modules import trace

    if given is None and shape is None:
        raise InputError(
            f"a {type(model).__name__} does not say what it takes; pass a batch of inputs as the example, "
            "such as example=torch.zeros(1, 3, 32, 32)"
        )
    return trace(model, torch.empty(1, *shape or (), device="meta") if given is None else given)


def on_domain(model: Model, example: Tensor | None, inputs: Inputs) -> tuple[Network, Domain]:
    domain, network = as_domain(inputs), as_network(model, example)
    if domain.center is not None:
        require_unnormalized(domain.fitted(network.input_shape).center, network)
    if network.input_limits and domain.is_bounded:
        require_unclipped(*domain.fitted(network.input_shape).hull(), network)
    return network, domain


def as_domain(given: Inputs) -> Domain:
    """None is all inputs, and a pair (low, high) is that box."""
    if given is None or isinstance(given, Domain):
        return given or EVERYWHERE
    ends = given.tolist() if isinstance(given, ARRAYS) else given
    if not isinstance(ends, tuple | list) or len(ends) != 2 or any(end is None for end in ends):
        raise InputError("a domain is None, a pair (low, high), or a certgsvd.Domain")
    if all(isinstance(end, tuple | list) and len(end) == 2 and _are_numbers(end) for end in ends):
        raise InputError(
            f"the domain {ends} could be a range for each input, or the box's two corners; "
            "write Domain(low=[…], high=[…])"
        )
    return Domain(*ends)


def _are_numbers(values: tuple[Any, ...] | list[Any]) -> bool:
    return all(isinstance(value, numbers.Real) for value in values)
