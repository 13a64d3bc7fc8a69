"""Works out, once, the constants of layers that touch their own state on each run, even in eval mode."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from certgsvd.core.errors import UnsupportedModel

# A weight has settled if so many more runs move it by at most so many roundings of its norm.
TRIAL_RUNS = 16
MOST_ROUNDINGS = 16

# These turn their sums into means on the first run, and branch on a counter. Neither depends on the input.
TORCHLIP_NORMS = {
    f"deel.torchlip.modules.normalization.{name}" for name in ("BatchLipNorm", "BatchCentering")
}
TORCHLIP_STATISTICS = ("_get_mean_and_update", "get_scaling")


class Settled(nn.Module):
    """Stands for a function that works out a constant."""

    value: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", value.detach().clone())
        self.eval()

    def forward(self, *_: Any, **__: Any) -> Tensor:
        # Through the product, the import lists it among the constants that are taken as torch rounds them.
        return self.value * 1


def settle(layer: nn.Module, path: str = "") -> list[str]:
    """Change a private copy in place. Returns what that assumes."""
    assumptions = []
    if f"{type(layer).__module__}.{type(layer).__name__}" in TORCHLIP_NORMS and not layer.training:
        for method in TORCHLIP_STATISTICS:
            vars(layer)[method] = settled = Settled(getattr(layer, method)(training=False))
            layer.add_module(f"settled_{method}", settled)
    for name, child in list(layer.named_children()):
        inner = f"{path}.{name}".lstrip(".")
        if not isinstance(child, parametrize.ParametrizationList):
            assumptions += settle(child, inner)
        elif (weight := _settled_weight(child, inner)) is not None:
            layer.add_module(name, Settled(weight))
            assumptions.append(
                f"{inner}: this weight updates itself on each run. The result is about its next value alone; "
                "fix it with parametrize.remove_parametrizations before you deploy the model."
            )
    return assumptions


def _settled_weight(parametrization: nn.Module, path: str) -> Tensor | None:
    """Its next result, if it updates itself in eval mode, as a power iteration may."""
    if any(part.training for part in parametrization.modules()):
        return None
    before, weight = _versions(parametrization), parametrization().clone()
    if _versions(parametrization) == before:
        return None
    allowed = MOST_ROUNDINGS * torch.finfo(weight.dtype).eps * weight.norm()
    if not all((parametrization() - weight).norm() <= allowed for _ in range(TRIAL_RUNS)):
        raise UnsupportedModel(
            path,
            "each run changes this weight by more than rounding, so the model is not one fixed function; "
            "run it until the weight settles, or fix the weight with parametrize.remove_parametrizations",
        )
    return weight


def _versions(module: nn.Module) -> list[int]:
    """Torch counts the writes to each tensor, but for those made in inference mode."""
    return [t._version for t in (*module.parameters(), *module.buffers()) if not t.is_inference()]
