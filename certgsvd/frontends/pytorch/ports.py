"""Makes a model of several inputs or outputs a function from one tensor to one."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.frontends.ports import Ports, assign, listed
from certgsvd.frontends.pytorch.wrappers import nested

WRAPPED = "_certgsvd_model"
CPU = torch.device("cpu")


class OneToOne(nn.Module):
    """The model as a function of its perturbed input: an argument of `forward`, or a layer's output."""

    def __init__(
        self, model: nn.Module, ports: Ports, dtype: torch.dtype, device: torch.device = CPU
    ) -> None:
        super().__init__()
        self.training, self.ports = False, ports
        self.add_module(WRAPPED, model)
        parameters = _parameters(model)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        names, required = [p.name for p in named], [p.name for p in named if p.default is p.empty]
        self.cut = None if ports.input in (None, *names) else _layer_path(model, ports.input)
        self.input, fixed = assign(names, required, ports, from_layer=self.cut is not None)
        self.fixed = {name: in_precision(value, dtype).to(device) for name, value in fixed.items()}
        self.by_position = self.input is None or not (
            fixed or parameters[0].name != self.input or parameters[0].kind == parameters[0].KEYWORD_ONLY
        )

    @property
    def model(self) -> nn.Module:
        return self.get_submodule(WRAPPED)

    def forward(self, x: Tensor) -> Tensor:
        fixed = {name: for_batch(value, len(x)) for name, value in self.fixed.items()}
        if self.cut is not None:
            result = self._run_from(self.cut, x, fixed)
        elif self.by_position:
            result = self.model(x)
        else:
            result = self.model(**{str(self.input): x}, **fixed)
        return chosen_output(result, self.ports.output)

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


def one_to_one(model: nn.Module, ports: Ports, x: Tensor, kind: type[OneToOne] = OneToOne) -> OneToOne:
    """People save a fixed input with its batch axis or without: only the model can tell which."""
    module = kind(model, ports, x.dtype)
    batched = {name: value if value.shape[:1] == (1,) else value[None] for name, value in ports.fixed.items()}
    if not batched or failure(module, x) is None:
        return module
    other = kind(model, Ports(ports.input, batched, ports.output), x.dtype)
    return other if isinstance(failure(other, x), InputError | None) else module


def failure(module: nn.Module, x: Tensor) -> Exception | None:
    try:
        module(x)
    except Exception as error:  # noqa: BLE001 - the model's own code may raise anything
        return error
    return None


def inner_path(path: str) -> str:
    """A layer's path within the user's model."""
    return path.removeprefix(WRAPPED).removeprefix(".")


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


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    """Those of `forward`. A wrapper that names none takes those of the module that it wraps."""
    for _, inner in nested(model):
        parameters = list(inspect.signature(inner.forward).parameters.values())
        if any(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            break
    return parameters


def _layer_path(model: nn.Module, name: str | None) -> str | None:
    """The full path of a layer, whose name may leave out the wrappers."""
    paths = {path for path, _ in model.named_modules(remove_duplicate=False) if path}
    return next((path for prefix, _ in nested(model) if (path := f"{prefix}{name}") in paths), None)
