"""Writes a module's weights while it trains."""

import io
import time
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from certgsvd.core.errors import InputError
from certgsvd.files import check_writable, write_whole
from certgsvd.frontends.checkpoints import load_weights
from certgsvd.frontends.pytorch.copies import private_copy

SUFFIXES = (".safetensors", ".pt", ".pth")
# Epochs that take less than this many seconds are written only now and then, and when training stops.
WRITE_EVERY = 1.0


def check_weights_path(path: str | Path) -> Path:
    if Path(path).suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot write weights to {path}: its name must end in {' or '.join(SUFFIXES)}")
    check_writable(path)
    # Not the target of a link: the name's suffix says what the format is.
    return Path(path).absolute()


def require_other_weights(path: Path, module: nn.Module) -> None:
    """A factory, or a Python caller, may have read the module's weights from a file that no option names."""
    if not path.exists():
        return
    other = private_copy(module)
    try:
        load_weights(other, path)
    except InputError:
        return
    pairs = zip(module.state_dict().values(), other.state_dict().values(), strict=True)
    if all(torch.equal(own.cpu().to(stored.dtype), stored) for own, stored in pairs):
        raise InputError(
            f"{path} holds the model's present weights, which would be lost; write to another name"
        )


class Checkpoint:
    """The weights after the last whole epoch, in memory and, with a `path`, in that file."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.epochs = path, 0
        self._pending: dict[str, Tensor] | None = None
        self._written = -WRITE_EVERY

    def keep(self, module: nn.Module, epochs: int) -> None:
        if self.path is not None:
            # Copies, since safetensors refuses tied weights.
            state = module.state_dict().items()
            self._pending = {name: value.to("cpu", copy=True).contiguous() for name, value in state}
        self.epochs = epochs
        if time.monotonic() - self._written >= WRITE_EVERY:
            self.write()

    def write(self) -> None:
        if self.path is None or self._pending is None:
            return
        if self.path.suffix.lower() == ".safetensors":
            write_whole(self.path, safetensors.torch.save(self._pending))
        else:
            torch.save(self._pending, buffer := io.BytesIO())
            write_whole(self.path, buffer.getvalue())
        self._pending, self._written = None, time.monotonic()
