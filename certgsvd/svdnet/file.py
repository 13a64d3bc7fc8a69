"""A saved SVDNet: its state dict as safetensors, with a versioned layout in the metadata."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.files import reading, write_whole
from certgsvd.frontends.pytorch.saved import WEIGHTS_LIMIT

SUFFIX, KEY, VERSION = ".safetensors", "certgsvd.svdnet", 1


class Versioned(BaseModel):
    version: PositiveInt


class Layout(Versioned):
    """The arguments of `SVDNet`. A part that the user gave as a module has no widths."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    input_shape: tuple[PositiveInt, ...]
    outputs: PositiveInt
    exact: bool
    encoder: tuple[PositiveInt, ...] | None
    decoder: tuple[PositiveInt, ...] | None

    def fewest_weights(self) -> int:
        size = math.prod(self.input_shape)
        encoder = () if self.encoder is None else (size, *self.encoder)
        # K reads at least as many entries as it has rows, and the decoder reads the same.
        code = max([*encoder[-1:], self.outputs])
        decoder = () if self.decoder is None else (code, *self.decoder, size)
        chains = encoder, (code, self.outputs), decoder
        return sum(a * b for chain in chains for a, b in itertools.pairwise(chain))


def write(path: Path, layout: Mapping[str, Any], state: Mapping[str, Tensor]) -> None:
    if path.suffix.lower() != SUFFIX:
        raise InputError(f"cannot write {path}: an SVDNet's file must end in {SUFFIX}")
    # Copies, because safetensors refuses tied weights.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    metadata = {KEY: Layout(version=VERSION, **layout).model_dump_json()}
    write_whole(path, safetensors.torch.save(tensors, metadata))


def read_layout(path: Path) -> Layout:
    with reading(path, WEIGHTS_LIMIT):
        try:
            with safetensors.safe_open(path, "pt") as file:
                text = (file.metadata() or {}).get(KEY)
            layout = _parsed(text)
        except (safetensors.SafetensorError, ValidationError) as error:
            raise InputError("it is damaged, or is not a saved SVDNet; copy or save it again") from error
        # A small file must not make us build a huge network.
        if layout.fewest_weights() > path.stat().st_size:
            raise InputError("it describes more weights than it holds; copy or save it again")
    return layout


def _parsed(text: str | None) -> Layout:
    if text is None:
        raise InputError(
            "it holds weights, but SVDNet.save did not write it; for an ordinary model, give "
            "file.py:factory or timm:NAME, and this file as --weights"
        )
    version = Versioned.model_validate_json(text).version
    if version != VERSION:
        raise InputError(f"its format is version {version}, and this certgsvd reads {VERSION}; upgrade it")
    return Layout.model_validate_json(text)
