"""Reads the .pt2 files of torch.export.save. torch's loader unpickles, so the file must be trusted."""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from certgsvd.errors import InputError, UnsupportedModel
from certgsvd.frontends.pytorch.isolation import private_randomness, silence, summary
from certgsvd.frontends.pytorch.lowering import functional, input_node
from certgsvd.frontends.pytorch.modules import widen
from certgsvd.frontends.pytorch.program import Source, Statistics, to_network
from certgsvd.graph.network import Network
from certgsvd.graph.ops import Shape


def load_archive(
    path: Path, *, input_shape: Sequence[int] | None, mean: Statistics, std: Statistics
) -> Network:
    """The program in the file, exported for a fixed or a dynamic batch."""
    program, source = open_archive(path, input_shape)
    example = input_node(program).meta["val"]
    with private_randomness(), silence():
        return to_network(program, source, mean, std, len(example) if _has_fixed_batch(example) else 1)


def open_archive(path: Path, input_shape: Sequence[int] | None) -> tuple[ExportedProgram, Source]:
    with private_randomness(), silence():
        try:
            with path.open("rb") as file:
                program = functional(move_to_device_pass(torch.export.load(file), "cpu"))
        except UnsupportedModel:
            raise
        except Exception as error:
            raise InputError(
                f"{path} is truncated, or is not a program that this version of torch can read "
                f"({summary(error)}); save it again with torch.export.save"
            ) from error
        example = input_node(program).meta["val"]
        shape = _sample_shape(path, example, input_shape)
        module = program.module()
        dtype = widen(module, example, *module.parameters())
        source = Source(str(path), module, shape, dtype, _only_batch(program, example), lambda _: module)
    return program, source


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
        raise InputError(f"{path} must take a floating-point tensor with a batch axis first; export it again")
    stored = [length if isinstance(length, int) else None for length in example.shape[1:]]
    if given is None and None in stored:
        raise InputError(f"{path} leaves the size of its input open; give one sample's with --input-shape")
    shape = tuple(example.shape[1:] if given is None else given)
    if len(shape) != len(stored) or any(a not in (None, b) for a, b in zip(stored, shape, strict=True)):
        raise InputError(
            f"{path} takes samples of shape {tuple(example.shape[1:])}, not {shape}; correct --input-shape"
        )
    return shape
