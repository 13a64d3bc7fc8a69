"""Reads the .pt2 files of torch.export.save. torch's loader unpickles, so the file must be trusted."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from certgsvd.core.errors import InputError
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.ops import Shape
from certgsvd.files import reading
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.ports import Ports, assign
from certgsvd.frontends.pytorch.given import require_no_global_hooks
from certgsvd.frontends.pytorch.isolation import private_randomness, silence
from certgsvd.frontends.pytorch.lowering import functional, input_nodes, outputs_of
from certgsvd.frontends.pytorch.ports import chosen_output, for_batch, in_precision
from certgsvd.frontends.pytorch.precision import WithoutNarrowing, has_narrow, widen
from certgsvd.frontends.pytorch.program import Source, lowered, require_agreement, require_narrow_agreement
from certgsvd.frontends.pytorch.saved import WEIGHTS_LIMIT, check_archive, parsing


def load_archive(
    path: Path, *, input_shape: Sequence[int] | None, mean: Statistics, std: Statistics, ports: Ports
) -> Network:
    """The program in the file, exported for a fixed or a dynamic batch."""

    def imported(wide: bool) -> tuple[Network, ExportedProgram, Source]:
        program, source = open_archive(path, input_shape, ports, wide)
        (example,) = (
            node.meta["val"] for name, node in input_nodes(program).items() if name not in source.others
        )
        batch = len(example) if _has_fixed_batch(example) else 1
        return lowered(program, source, mean, std, ports, batch, _is_narrow(program)), program, source

    require_no_global_hooks()
    with private_randomness(), silence():
        network, program, source = imported(wide=False)
        if not _is_narrow(program):
            require_agreement(network, program, source)
            return network
        checked, program, source = imported(wide=True)
        require_agreement(checked, program, source)
        require_narrow_agreement(network, checked)
        return network


def _is_narrow(program: ExportedProgram) -> bool:
    """Whether it was exported with a 16-bit input or weight."""
    given = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    return has_narrow(value.dtype for value in given if isinstance(value, Tensor))


def open_archive(
    path: Path, input_shape: Sequence[int] | None, ports: Ports, wide: bool = False
) -> tuple[ExportedProgram, Source]:
    """With `wide`, a 16-bit program runs in float32."""
    with private_randomness(), silence():
        with reading(path, WEIGHTS_LIMIT), parsing("a program that this version of torch can read"):
            check_archive(path, WEIGHTS_LIMIT)
            with path.open("rb") as file:
                program = functional(move_to_device_pass(torch.export.load(file), "cpu"))
        return program, _source(path, program, input_shape, ports, wide)


def _source(
    path: Path, program: ExportedProgram, input_shape: Sequence[int] | None, ports: Ports, wide: bool
) -> Source:
    examples = {name: node.meta.get("val") for name, node in input_nodes(program).items()}
    tensors = {name: example for name, example in examples.items() if isinstance(example, Tensor)}
    perturbed, fixed = assign(list(tensors), list(tensors), ports)
    if perturbed is None:
        raise InputError(f"{path} takes no tensor; export it again")
    example, module = tensors[perturbed], program.module()
    shape = _sample_shape(path, example, input_shape)
    dtype = widen(module, example, *module.parameters()) if wide else example.dtype
    fixed = {
        name: _fitted(name, value, tensors[name], dtype if wide else tensors[name].dtype)
        for name, value in fixed.items()
    }
    batched = {name for name in fixed if str(tensors[name].shape[:1]) == str(example.shape[:1])}

    def forward(x: Tensor) -> Any:
        copies = {
            name: for_batch(value, len(x)) if name in batched else value.clone()
            for name, value in fixed.items()
        }
        args, kwargs = program.call_spec.in_spec.unflatten(
            list({**examples, **copies, perturbed: x}.values())
        )
        with WithoutNarrowing(dtype) if wide else contextlib.nullcontext():
            return chosen_output(module(*args, **kwargs), ports.output)

    chosen_output(outputs_of(program), ports.output)
    others = {name: fixed.get(name, value) for name, value in examples.items() if name != perturbed}
    batch = _only_batch(program, example)
    return Source(str(path), forward, shape, dtype, batch, lambda _: module, others, ports.output)


def _fitted(name: str, value: Tensor, example: Tensor, dtype: torch.dtype) -> Tensor:
    """A fixed input in the program's type, with a batch axis if it was saved without."""
    if value.ndim not in (example.ndim, example.ndim - 1):
        raise InputError(
            f"--fix {name} has shape {tuple(value.shape)}, but the model takes {tuple(example.shape)}"
        )
    converted = value.to(example.dtype)
    if not example.is_floating_point() and not torch.equal(converted.double(), value.double()):
        raise InputError(f"--fix {name} holds values that are not {example.dtype}; save it in that type")
    return in_precision(converted if value.ndim == example.ndim else converted[None], dtype)


def _has_fixed_batch(example: Tensor) -> bool:
    return isinstance(example.shape[0], int)


def _only_batch(program: ExportedProgram, example: Tensor) -> int | None:
    """A batch size that the program takes, or None if it takes them all."""
    if _has_fixed_batch(example):
        return len(example)
    sizes = {str(symbol): sizes for symbol, sizes in program.range_constraints.items()}[str(example.shape[0])]
    # torch lets a batch of one pass a lower limit of two.
    return None if sizes.lower <= 2 and sizes.upper > sys.maxsize // 2 else max(int(sizes.lower), 2)


def _sample_shape(path: Path, example: Tensor, given: Sequence[int] | None) -> Shape:
    if example.ndim < 2 or not example.is_floating_point():
        raise InputError(
            f"{path} must take a floating-point tensor with a batch axis first; choose one with --input or, "
            "if it takes token ids, export the part from the embeddings on"
        )
    stored = [length if isinstance(length, int) else None for length in example.shape[1:]]
    if given is None and None in stored:
        raise InputError(f"{path} leaves the size of its input open; give one sample's with --input-shape")
    shape = tuple(example.shape[1:] if given is None else given)
    if len(shape) != len(stored) or any(a not in (None, b) for a, b in zip(stored, shape, strict=True)):
        raise InputError(
            f"{path} takes samples of shape {tuple(example.shape[1:])}, not {shape}; correct --input-shape"
        )
    return shape
