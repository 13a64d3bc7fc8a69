"""Records how tensors are computed from a module's weights, to compute them again from newer weights.

The import turns weights into a graph's constants by transposing, reshaping, or evaluating a parametrisation.
It is far too slow to repeat at each step of training, but those few operations are not.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from certgsvd.frontends.pytorch.folding import leaves
from certgsvd.frontends.pytorch.rule import aten

# A replay has one dtype and one device, and must keep its gradient.
COPIES = {aten.detach.default, aten.clone.default, aten._to_copy.default, aten.lift_fresh.default}


@dataclass(frozen=True, eq=False)
class Computed:
    """The tensor at `position` among the results of an op, some of whose arguments are recipes."""

    op: Callable[..., Any]
    arguments: tuple[Any, Any]
    position: int


@dataclass(frozen=True)
class Weight:
    name: str


Recipe = Computed | Weight


class Tape(TorchDispatchMode):
    """While it is entered, each tensor that depends on the named `weights` gets a recipe."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.recipes: dict[Tensor, Recipe] = {weight: Weight(name) for name, weight in weights.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not any(tensor in self.recipes for tensor in leaves((args, kwargs), Tensor)):
            return result
        if func in COPIES and args[0].is_floating_point() and result.is_floating_point():
            self.recipes[result] = self.recipes[args[0]]
            return result
        arguments = map_aggregate((args, kwargs or {}), self._recipe_or_value)
        for position, tensor in enumerate(leaves(result, Tensor)):
            self.recipes[tensor] = Computed(func, arguments, position)
        return result

    def _recipe_or_value(self, value: Any) -> Any:
        return self.recipes.get(value, value) if isinstance(value, Tensor) else value


def replayed(
    recipes: Iterable[Recipe], weight: Callable[[str], Tensor], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Each recipe's tensor on that device and in that dtype, differentiable in what `weight` returns."""
    done: dict[Recipe, Tensor] = {}

    def value(part: Any) -> Any:
        if isinstance(part, Weight):
            return value(weight(part.name))
        if isinstance(part, Computed):
            if part not in done:
                args, kwargs = map_aggregate(part.arguments, value)
                done[part] = leaves(part.op(*args, **kwargs), Tensor)[part.position]
            return done[part]
        if isinstance(part, Tensor):
            return part.to(device, dtype if part.is_floating_point() else part.dtype)
        if isinstance(part, torch.dtype) and part.is_floating_point:
            return dtype
        return device if isinstance(part, torch.device) else part

    return list(map(value, recipes))
