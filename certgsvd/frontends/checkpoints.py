"""Reads weights as people save them, and puts them into a module without rounding any."""

import argparse
import pickle
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from certgsvd.errors import InputError
from certgsvd.frontends.pytorch.isolation import silence, summary
from certgsvd.frontends.pytorch.modules import widen

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
WRAPPER_KEYS = ("state_dict", "model", "model_state_dict")


def load_weights(module: nn.Module, path: Path, trust_pickle: bool = False) -> None:
    """Fill the module from the checkpoint, whose keys and shapes must be exactly the module's."""
    stored = read_state_dict(path, trust_pickle)
    widen(module, *stored.values(), *module.parameters())
    own = module.state_dict(keep_vars=True)
    state = _renamed(stored, own)
    for key in state.keys() & own.keys():
        if not nn.parameter.is_lazy(own[key]) and state[key].shape != own[key].shape:
            raise InputError(
                f"{path}: '{key}' has shape {tuple(state[key].shape)}, but the model's has "
                f"{tuple(own[key].shape)}; build the model as it was for training"
            )
    try:
        with silence():
            missing, surplus = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model ({' '.join(str(error).split())[:300]})") from error
    # safetensors stores a tied weight under just one of its names.
    filled = {id(own[key]) for key in state.keys() & own.keys()}
    missing = [key for key in missing if id(own.get(key)) not in filled]
    if missing or surplus:
        problems = [
            f"{_listed(keys)} {what}" for keys, what in ((missing, "missing"), (surplus, "surplus")) if keys
        ]
        raise InputError(
            f"{path} does not fit the model: {'; '.join(problems)}. Build the model as it was for training"
        )
    _require_stored_exactly(module, state, path)


def read_state_dict(path: Path, trust_pickle: bool = False) -> dict[str, Tensor]:
    """The tensors in the file, on the CPU, in the dtypes in which they are stored."""
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path given to --weights")
    if path.suffix.lower() not in (".safetensors", *TORCH_SUFFIXES):
        raise InputError(f"{path}: weights must be a .safetensors, .pt, .pth or .ckpt file")
    content = _read(path, trust_pickle)
    if isinstance(content, Mapping):
        wrappers = [key for key in WRAPPER_KEYS if isinstance(content.get(key), Mapping | nn.Module)]
        if len(wrappers) > 1:
            raise InputError(
                f"{path} has both '{wrappers[0]}' and '{wrappers[1]}'; save the one to certify alone"
            )
        content = content[wrappers[0]] if wrappers else content
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}; save model.state_dict() instead")
    others = [
        str(key) for key, value in content.items() if not (isinstance(key, str) and isinstance(value, Tensor))
    ]
    if others:
        raise InputError(
            f"{path} is not a state dict, since it has entries that are not tensors ({_listed(others)}); "
            "save model.state_dict() alone, or under 'state_dict' or 'model'"
        )
    return dict(content)


def _read(path: Path, trust_pickle: bool) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        # Training scripts often store their options, as plain data, beside the weights.
        with silence(), torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=not trust_pickle)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds pickled objects, and loading them could run code; save only "
                "model.state_dict(), or pass --trust-pickle if you trust the file"
            ) from error
        # torch's text for a bad pickle advises switching the safety off, which would not help.
        cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({summary(error)})"
        raise InputError(
            f"{path} is truncated or is not a readable checkpoint{cause}; copy or save it again"
        ) from error


def _renamed(stored: Mapping[str, Tensor], own: Collection[str]) -> dict[str, Tensor]:
    """The state dict without the prefixes of wrappers such as DataParallel, torch.compile and Lightning."""
    by_plain_name = {_plain(key): key for key in own}
    votes: Counter[str] = Counter({"": 0})
    for key in map(_plain, stored):
        cuts = [0, *(position + 1 for position, letter in enumerate(key) if letter == ".")]
        votes.update(key[:cut] for cut in cuts if key[cut:] in by_plain_name)
    prefix = votes.most_common(1)[0][0]
    names = {
        key: _plain(key).removeprefix(prefix) if _plain(key).startswith(prefix) else key for key in stored
    }
    renamed = {by_plain_name.get(name, name): stored[key] for key, name in names.items()}
    # Where two keys would become one, the strict comparison reports the file's own names.
    whole = len(renamed) == len(stored) and not any(
        name in own and not _plain(key).startswith(prefix) for key, name in names.items()
    )
    return renamed if whole else dict(stored)


def _plain(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _require_stored_exactly(module: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    for key, loaded in module.state_dict().items():
        if key not in state or loaded.is_meta:
            continue
        stored = state[key]
        if stored.is_complex() or not loaded.cpu().double().allclose(stored.double(), 0, 0, equal_nan=True):
            raise InputError(
                f"{path}: the model does not keep '{key}' as it is stored, because it ties it to another "
                "weight or gives it another type; build the model as it was for training"
            )


def _listed(keys: Collection[str]) -> str:
    shown = ", ".join(f"'{key}'" for key in list(keys)[:3])
    return shown if len(keys) <= 3 else f"{shown} and {len(keys) - 3} more"
