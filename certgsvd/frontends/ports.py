"""The user's choice among a model's inputs and outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.errors import InputError


@dataclass(frozen=True, eq=False)
class Ports:
    """Which input is perturbed, what the others hold for a batch of one, and which output counts."""

    input: str | None = None
    fixed: Mapping[str, Tensor] = field(default_factory=dict)
    output: str | None = None

    def sentences(self) -> Iterator[str]:
        """What a reader of the result must know of these choices."""
        if self.input is not None:
            yield f"The input is '{self.input}'."
        if self.fixed:
            yield f"The result holds only for the given values of {listed(list(self.fixed))}."
        if self.output is not None:
            yield f"The output is '{self.output}'."


def as_fixed(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"the fixed value of '{name}' must be a tensor, not a {type(value).__name__}"
        ) from error


def assign(
    names: Sequence[str], required: Sequence[str], ports: Ports, from_layer: bool = False
) -> tuple[str | None, dict[str, Tensor]]:
    """The name of the perturbed input, if it has one, and the others' values. A number is a position."""

    def named(given: str, option: str) -> str:
        by_position = {str(position): name for position, name in enumerate(names)}
        if given not in names and given not in by_position:
            raise InputError(f"{option}: the model has no input '{given}'; it has {listed(names)}")
        return by_position.get(given, given)

    fixed = {named(given, "--fix"): value for given, value in ports.fixed.items()}
    free = [name for name in (*required, *names) if name not in fixed]
    perturbed = next(iter(free), None) if ports.input is None else ports.input
    perturbed = None if from_layer or perturbed is None else named(perturbed, "--input")
    if len(fixed) < len(ports.fixed) or perturbed in fixed or (fixed and not free and not from_layer):
        raise InputError("an input is fixed twice, or is both fixed and perturbed; drop one --fix")
    if missing := [name for name in required if name != perturbed and name not in fixed]:
        raise InputError(
            f"the model takes the inputs {listed(required)}; perturb one with --input NAME, and give each "
            f"other one a value, as in --fix {missing[0]}=FILE"
        )
    return perturbed, fixed


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:12]) or "no named one"
    return shown if len(names) <= 12 else f"{shown} and {len(names) - 12} more"
