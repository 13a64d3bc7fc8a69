"""Reads weights as people save them, and puts them into a module. Only a 16-bit module rounds them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from torch import Tensor, nn

from certgsvd.core.errors import InputError
from certgsvd.files import reading
from certgsvd.frontends.ports import listed
from certgsvd.frontends.pytorch.isolation import silence
from certgsvd.frontends.pytorch.precision import NARROW, has_narrow, stored_types, widen
from certgsvd.frontends.pytorch.saved import WEIGHTS_LIMIT, load_tensors, parsing

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
WRAPPER_KEYS = ("state_dict", "model", "model_state_dict")
AVERAGED = re.compile(r"(^|_)(ema|swa)(_|$)", re.IGNORECASE)


def load_weights(module: nn.Module, path: Path, trust_pickle: bool = False) -> None:
    """Fill the module from the checkpoint, whose keys and shapes must be exactly the module's."""
    stored = read_state_dict(path, trust_pickle)
    if not has_narrow(stored_types(module)):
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
            f"{listed(keys)} {what}" for keys, what in ((missing, "missing"), (surplus, "surplus")) if keys
        ]
        raise InputError(
            f"{path} does not fit the model: {'; '.join(problems)}. Build the model as it was for training"
        )
    _require_stored_exactly(module, state, path)


def read_state_dict(path: Path, trust_pickle: bool = False) -> dict[str, Tensor]:
    """The tensors in the file, on the CPU, in the dtypes in which they are stored."""
    with reading(path, WEIGHTS_LIMIT), parsing("a checkpoint"):
        if path.suffix.lower() not in (".safetensors", *TORCH_SUFFIXES):
            raise InputError("weights must be a .safetensors, .pt, .pth or .ckpt file")
        instead = "save only model.state_dict(), or pass --trust-pickle if you trust the file"
        content = load_tensors(path, WEIGHTS_LIMIT, instead, trust_pickle)
    if isinstance(content, Mapping):
        wrappers = [key for key in WRAPPER_KEYS if isinstance(content.get(key), Mapping | nn.Module)]
        # Training scripts keep a running average of the weights too, and often deploy that one.
        averages = [
            key
            for key, value in content.items()
            if AVERAGED.search(str(key)) and isinstance(value, Mapping | nn.Module)
        ]
        wrappers += averages if wrappers else []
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
            f"{path} is not a state dict, since it has entries that are not tensors ({listed(others)}); "
            "save model.state_dict() alone, or under 'state_dict' or 'model'"
        )
    return dict(content)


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
        if loaded.dtype in NARROW and stored.is_floating_point():
            stored = stored.to(loaded.dtype)
        if loaded.dtype == stored.dtype and not stored.is_complex() and stored.equal(loaded.cpu()):
            continue
        if stored.is_complex() or not loaded.cpu().double().allclose(stored.double(), 0, 0, equal_nan=True):
            raise InputError(
                f"{path}: the model does not keep '{key}' as it is stored, because it ties it to another "
                "weight or gives it another type; build the model as it was for training"
            )
