"""Makes a model of several inputs or outputs a function from one tensor to one."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from certgsvd.errors import InputError, UnsupportedModel

WRAPPED = "_certgsvd_model"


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


class OneToOne(nn.Module):
    """The model as a function of its perturbed input: an argument of `forward`, or a layer's output."""

    def __init__(self, model: nn.Module, ports: Ports, dtype: torch.dtype) -> None:
        super().__init__()
        self.training, self.output = False, ports.output
        self.add_module(WRAPPED, model)
        parameters = inspect.signature(model.forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        names, required = [p.name for p in named], [p.name for p in named if p.default is p.empty]
        self.cut = ports.input if ports.input not in names and ports.input in _layers(model) else None
        self.input, fixed = assign(names, required, ports, from_layer=self.cut is not None)
        self.fixed = {name: in_precision(value, dtype) for name, value in fixed.items()}

    @property
    def model(self) -> nn.Module:
        return self.get_submodule(WRAPPED)

    def forward(self, x: Tensor) -> Tensor:
        fixed = {name: for_batch(value, len(x)) for name, value in self.fixed.items()}
        if self.cut is not None:
            result = self._run_from(self.cut, x, fixed)
        elif self.input is None or not (fixed or self._needs_keyword(self.input)):
            result = self.model(x)
        else:
            result = self.model(**{self.input: x}, **fixed)
        return chosen_output(result, self.output)

    def _needs_keyword(self, name: str) -> bool:
        first = next(iter(inspect.signature(self.model.forward).parameters.values()))
        return first.name != name or first.kind == first.KEYWORD_ONLY

    def _run_from(self, path: str, x: Tensor, fixed: Mapping[str, Tensor]) -> Any:
        shapes: list[object] = []

        def replace(layer: nn.Module, inputs: Any, own: Any) -> Any:
            shapes.append(tuple(own.shape) if isinstance(own, Tensor) else type(own).__name__)
            return x if shapes[-1] == tuple(x.shape) else own

        with self.model.get_submodule(path).register_forward_hook(replace):
            result = self.model(**fixed)
        if shapes != [tuple(x.shape)]:
            raise UnsupportedModel(
                path,
                f"to be the input it must run once and return a tensor of shape {tuple(x.shape)}, but it "
                f"returns {shapes or 'nothing'}; correct --input-shape, or choose another --input",
            )
        return result


def inner_path(path: str) -> str:
    """A layer's path within the user's model."""
    return path.removeprefix(WRAPPED).removeprefix(".")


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


def chosen_output(result: Any, name: str | None) -> Any:
    """One of the tensors, or of a program's nodes, in nested tuples, dicts and dataclasses."""
    outputs = dict(_named_outputs(result, ()))
    if name is None and len(outputs) == 1:
        return next(iter(outputs.values()))
    if name not in outputs:
        found = f"has no output '{name}'" if name is not None else f"returns {len(outputs)} tensors"
        way_out = f"choose one of {listed(list(outputs))} with --output-name" if outputs else "return one"
        raise UnsupportedModel("output", f"the model {found}; {way_out}")
    return outputs[name]


def in_precision(value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.detach().to("cpu", dtype if value.is_floating_point() else value.dtype)


def for_batch(value: Tensor, size: int) -> Tensor:
    """A copy, which the model may write to, with a leading axis of length 1 repeated for each sample."""
    return (value.expand(size, *value.shape[1:]) if value.shape[:1] == (1,) else value).clone()


def _named_outputs(result: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(result, Tensor | fx.Node):
        yield ".".join(path) or "0", result
    for key, part in _parts(result):
        yield from _named_outputs(part, (*path, str(key)))


def _parts(result: Any) -> Sequence[tuple[object, Any]]:
    if isinstance(result, Mapping):
        return list(result.items())
    if isinstance(result, tuple | list):
        return list(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    if dataclasses.is_dataclass(result):
        return [(entry.name, getattr(result, entry.name)) for entry in dataclasses.fields(result)]
    return []


def _layers(model: nn.Module) -> set[str]:
    return {path for path, _ in model.named_modules(remove_duplicate=False) if path}


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:12]) or "no named one"
    return shown if len(names) <= 12 else f"{shown} and {len(names) - 12} more"
