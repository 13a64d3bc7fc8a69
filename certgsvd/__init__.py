"""Proved Lipschitz bounds, generalized SVDs and robustness radii for neural networks."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from certgsvd.core.errors import CertgsvdError, InputError, InvalidCertificate, UnsupportedModel

# onnxruntime reads this when it is imported. Without it, it reports each model that it runs to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from certgsvd.analyses.gsvd.analysis import anchored_gsvd as anchored_gsvd
    from certgsvd.analyses.gsvd.analysis import gsvd as gsvd
    from certgsvd.analyses.gsvd.result import GSVD as GSVD
    from certgsvd.analyses.gsvd.result import AnchoredGSVD as AnchoredGSVD
    from certgsvd.analyses.gsvd.spectra import Spectra as Spectra
    from certgsvd.analyses.gsvd.spectra import spectra as spectra
    from certgsvd.analyses.jacobians.analysis import jacobian as jacobian
    from certgsvd.analyses.jacobians.result import Jacobian as Jacobian
    from certgsvd.analyses.lipschitz.analysis import lipschitz as lipschitz
    from certgsvd.analyses.lipschitz.result import LipschitzBound as LipschitzBound
    from certgsvd.analyses.prove.analysis import prove as prove
    from certgsvd.analyses.prove.result import Answer as Answer
    from certgsvd.analyses.radius.analysis import radius as radius
    from certgsvd.analyses.radius.result import Radii as Radii
    from certgsvd.analyses.ranges.analysis import output_range as output_range
    from certgsvd.analyses.ranges.result import Ranges as Ranges
    from certgsvd.analyses.verification import load_anchored_gsvd as load_anchored_gsvd
    from certgsvd.analyses.verification import load_gsvd as load_gsvd
    from certgsvd.analyses.verification import verify as verify
    from certgsvd.blackbox.detector import Detector as Detector
    from certgsvd.blackbox.detector import detection as detection
    from certgsvd.blackbox.estimation import estimate as estimate
    from certgsvd.blackbox.query_attack import guided_attack as guided_attack
    from certgsvd.core.graph.domain import Domain as Domain
    from certgsvd.core.graph.network import Network as Network
    from certgsvd.frontends.bare import load_bare as load_bare
    from certgsvd.frontends.custom import register_rule as register_rule
    from certgsvd.frontends.data import Samples as Samples
    from certgsvd.frontends.data import read_data as read_data
    from certgsvd.frontends.load import load as load
    from certgsvd.frontends.properties import Property as Property
    from certgsvd.frontends.properties import read_property as read_property
    from certgsvd.frontends.properties import read_vnnlib as read_vnnlib
    from certgsvd.frontends.pytorch.modules import trace as trace
    from certgsvd.reporting.black_box_figures import plot_roc as plot_roc
    from certgsvd.reporting.black_box_figures import plot_spectra as plot_spectra
    from certgsvd.reporting.figures import plot_bias as plot_bias
    from certgsvd.reporting.figures import plot_pullbacks as plot_pullbacks
    from certgsvd.reporting.report import report as report
    from certgsvd.reporting.spectrum_figures import plot_against_radius as plot_against_radius
    from certgsvd.reporting.spectrum_figures import plot_gsvd as plot_gsvd
    from certgsvd.svdnet.bias import Bias as Bias
    from certgsvd.svdnet.bias import bias as bias
    from certgsvd.svdnet.module import SVDNet as SVDNet
    from certgsvd.svdnet.pullbacks import Pullbacks as Pullbacks
    from certgsvd.svdnet.pullbacks import interpolate as interpolate
    from certgsvd.svdnet.pullbacks import null_samples as null_samples
    from certgsvd.training.estimate import LipschitzEstimate as LipschitzEstimate
    from certgsvd.training.hardening import Hardened as Hardened
    from certgsvd.training.hardening import harden as harden
    from certgsvd.training.losses import lipschitz_penalty as lipschitz_penalty
    from certgsvd.training.losses import margin_loss as margin_loss

# Imported on first use, so that `certgsvd --help` does not wait for torch.
_HOMES = {
    "load": "frontends.load",
    "trace": "frontends.pytorch.modules",
    "read_data": "frontends.data",
    "Samples": "frontends.data",
    "register_rule": "frontends.custom",
    "read_vnnlib": "frontends.properties",
    "read_property": "frontends.properties",
    "Property": "frontends.properties",
    "Domain": "core.graph.domain",
    "Network": "core.graph.network",
    "lipschitz": "analyses.lipschitz.analysis",
    "LipschitzBound": "analyses.lipschitz.result",
    "jacobian": "analyses.jacobians.analysis",
    "Jacobian": "analyses.jacobians.result",
    "gsvd": "analyses.gsvd.analysis",
    "GSVD": "analyses.gsvd.result",
    "anchored_gsvd": "analyses.gsvd.analysis",
    "AnchoredGSVD": "analyses.gsvd.result",
    "spectra": "analyses.gsvd.spectra",
    "Spectra": "analyses.gsvd.spectra",
    "load_anchored_gsvd": "analyses.verification",
    "plot_gsvd": "reporting.spectrum_figures",
    "plot_against_radius": "reporting.spectrum_figures",
    "SVDNet": "svdnet.module",
    "bias": "svdnet.bias",
    "Bias": "svdnet.bias",
    "null_samples": "svdnet.pullbacks",
    "interpolate": "svdnet.pullbacks",
    "Pullbacks": "svdnet.pullbacks",
    "plot_bias": "reporting.figures",
    "plot_pullbacks": "reporting.figures",
    "load_bare": "frontends.bare",
    "estimate": "blackbox.estimation",
    "guided_attack": "blackbox.query_attack",
    "Detector": "blackbox.detector",
    "detection": "blackbox.detector",
    "plot_spectra": "reporting.black_box_figures",
    "plot_roc": "reporting.black_box_figures",
    "radius": "analyses.radius.analysis",
    "Radii": "analyses.radius.result",
    "prove": "analyses.prove.analysis",
    "Answer": "analyses.prove.result",
    "output_range": "analyses.ranges.analysis",
    "Ranges": "analyses.ranges.result",
    "report": "reporting.report",
    "verify": "analyses.verification",
    "load_gsvd": "analyses.verification",
    "LipschitzEstimate": "training.estimate",
    "harden": "training.hardening",
    "Hardened": "training.hardening",
    "margin_loss": "training.losses",
    "lipschitz_penalty": "training.losses",
}

__all__ = ["CertgsvdError", "InputError", "InvalidCertificate", "UnsupportedModel", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("certgsvd.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'certgsvd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"certgsvd.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
