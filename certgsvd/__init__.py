"""Proved Lipschitz bounds, generalized SVDs and robustness radii for neural networks."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from certgsvd.errors import CertgsvdError, InputError, InvalidCertificate, UnsupportedModel

# onnxruntime reads this when it is imported. Without it, it reports each model that it runs to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from certgsvd.bounds.analysis import lipschitz as lipschitz
    from certgsvd.bounds.result import LipschitzBound as LipschitzBound
    from certgsvd.decomposition.bias import Bias as Bias
    from certgsvd.decomposition.bias import bias as bias
    from certgsvd.decomposition.certified import GSVD as GSVD
    from certgsvd.decomposition.construction import gsvd as gsvd
    from certgsvd.decomposition.detector import Detector as Detector
    from certgsvd.decomposition.detector import detection as detection
    from certgsvd.decomposition.estimation import estimate as estimate
    from certgsvd.decomposition.pullbacks import Pullbacks as Pullbacks
    from certgsvd.decomposition.pullbacks import interpolate as interpolate
    from certgsvd.decomposition.pullbacks import null_samples as null_samples
    from certgsvd.decomposition.query_attack import guided_attack as guided_attack
    from certgsvd.decomposition.svdnet import SVDNet as SVDNet
    from certgsvd.frontends.bare import load_bare as load_bare
    from certgsvd.frontends.custom import register_rule as register_rule
    from certgsvd.frontends.load import load as load
    from certgsvd.frontends.pytorch import trace as trace
    from certgsvd.frontends.vnnlib import read_vnnlib as read_vnnlib
    from certgsvd.graph.domain import Domain as Domain
    from certgsvd.graph.network import Network as Network
    from certgsvd.reporting.black_box_figures import plot_roc as plot_roc
    from certgsvd.reporting.black_box_figures import plot_spectra as plot_spectra
    from certgsvd.reporting.figures import plot_bias as plot_bias
    from certgsvd.reporting.figures import plot_pullbacks as plot_pullbacks
    from certgsvd.reporting.report import report as report
    from certgsvd.robustness.analysis import radius as radius
    from certgsvd.robustness.result import Radii as Radii
    from certgsvd.verifier import load_gsvd as load_gsvd
    from certgsvd.verifier import verify as verify

# Imported on first use, so that `certgsvd --help` does not wait for torch.
_HOMES = {
    "load": "frontends.load",
    "trace": "frontends.pytorch",
    "register_rule": "frontends.custom",
    "read_vnnlib": "frontends.vnnlib",
    "Domain": "graph.domain",
    "Network": "graph.network",
    "lipschitz": "bounds.analysis",
    "LipschitzBound": "bounds.result",
    "gsvd": "decomposition.construction",
    "GSVD": "decomposition.certified",
    "SVDNet": "decomposition.svdnet",
    "bias": "decomposition.bias",
    "Bias": "decomposition.bias",
    "null_samples": "decomposition.pullbacks",
    "interpolate": "decomposition.pullbacks",
    "Pullbacks": "decomposition.pullbacks",
    "plot_bias": "reporting.figures",
    "plot_pullbacks": "reporting.figures",
    "load_bare": "frontends.bare",
    "estimate": "decomposition.estimation",
    "guided_attack": "decomposition.query_attack",
    "Detector": "decomposition.detector",
    "detection": "decomposition.detector",
    "plot_spectra": "reporting.black_box_figures",
    "plot_roc": "reporting.black_box_figures",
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
