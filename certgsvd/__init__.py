"""Proved Lipschitz bounds, generalized SVDs and robustness radii for neural networks."""

import importlib
from typing import TYPE_CHECKING, Any

from certgsvd.errors import CertgsvdError, InputError, InvalidCertificate, UnsupportedModel

if TYPE_CHECKING:
    from certgsvd.bounds.analysis import lipschitz as lipschitz
    from certgsvd.bounds.result import LipschitzBound as LipschitzBound
    from certgsvd.decomposition.certified import GSVD as GSVD
    from certgsvd.decomposition.construction import gsvd as gsvd
    from certgsvd.decomposition.svdnet import SVDNet as SVDNet
    from certgsvd.frontends.load import load as load
    from certgsvd.frontends.pytorch import trace as trace
    from certgsvd.frontends.vnnlib import read_vnnlib as read_vnnlib
    from certgsvd.graph.domain import Domain as Domain
    from certgsvd.graph.network import Network as Network
    from certgsvd.reporting.report import report as report
    from certgsvd.robustness.analysis import radius as radius
    from certgsvd.robustness.result import Radii as Radii
    from certgsvd.verifier import load_gsvd as load_gsvd
    from certgsvd.verifier import verify as verify

# Imported on first use, so that `certgsvd --help` does not wait for torch.
_HOMES = {
    "load": "frontends.load",
    "trace": "frontends.pytorch",
    "read_vnnlib": "frontends.vnnlib",
    "Domain": "graph.domain",
    "Network": "graph.network",
    "lipschitz": "bounds.analysis",
    "LipschitzBound": "bounds.result",
    "gsvd": "decomposition.construction",
    "GSVD": "decomposition.certified",
    "SVDNet": "decomposition.svdnet",
    "radius": "robustness.analysis",
    "Radii": "robustness.result",
    "report": "reporting.report",
    "verify": "verifier",
    "load_gsvd": "verifier",
}

__all__ = ["CertgsvdError", "InputError", "InvalidCertificate", "UnsupportedModel", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'certgsvd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"certgsvd.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
