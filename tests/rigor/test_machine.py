"""torch's global settings, as a caller may have left them."""

import contextlib
import threading

import pytest
import torch
from torch import backends, nn

import certgsvd
from certgsvd import InputError
from certgsvd.core.options import silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.core.verifier import check_claim
from tests.nets import mlp
from tests.rigor.settings import assigned, called

NETWORK = mlp(
    [[[1.0, -0.5, 0.25], [-0.75, 1.0, 0.5], [0.5, 0.5, -1.0]], [[1.0, -1.0, 0.5], [-0.5, 0.75, 1.0]]]
)
X = torch.tensor([[1.0, 0.25, 0.5]], dtype=torch.float64)


@contextlib.contextmanager
def flushing():
    torch.ones(2**20).exp()  # Threads that first start while this one flushes would go on flushing.
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def test_no_weight_is_read_as_zero():
    module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)).eval()
    nn.init.constant_(module[0].weight, 1e-39)
    nn.init.constant_(module[1].weight, 1e38)
    with flushing(), pytest.raises(InputError, match="flushes subnormal"):
        certgsvd.trace(module, torch.zeros(1, 1))
    assert certgsvd.lipschitz(certgsvd.trace(module, torch.zeros(1, 1)), effort="fast").upper > 0.099


WAYS_IN = {
    "load": lambda: certgsvd.load("any.onnx"),
    "lipschitz": lambda: certgsvd.lipschitz(NETWORK, effort="fast"),
    "gsvd": lambda: certgsvd.gsvd(NETWORK, effort="fast"),
    "radius": lambda: certgsvd.radius(NETWORK, X, effort="fast"),
    "verify": lambda: certgsvd.verify("any.cert", NETWORK),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_nothing_is_proved_without_subnormals(way):
    with flushing(), pytest.raises(InputError, match="flushes subnormal"):
        WAYS_IN[way]()


def test_the_core_s_verifier_needs_no_caller_to_look_for_subnormals():
    certificate = certgsvd.lipschitz(NETWORK, method="blocks", effort="fast").certificate()
    with flushing(), pytest.raises(InputError, match="flushes subnormal"):
        check_claim(certificate, NETWORK, torch.device("cpu"), silent)


def test_nothing_is_proved_with_emulated_float64(monkeypatch):
    monkeypatch.setenv("CUBLAS_EMULATE_DOUBLE_PRECISION", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match="unset it"):
        certgsvd.lipschitz(NETWORK, effort="fast", device="cpu")


SETTINGS = {
    "bfloat16": lambda: called(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "inference mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "float64": lambda: called(torch.set_default_dtype, torch.float64, torch.float32),
    "default device": lambda: called(torch.set_default_device, "meta", None),
    "deterministic": lambda: called(torch.set_deterministic_debug_mode, "error", "default"),
    "benchmark": lambda: assigned(backends.cudnn, "benchmark", True),
    "short products": lambda: called(torch.set_float32_matmul_precision, "medium", "highest"),
    "old TF32 switch": lambda: assigned(backends.cuda.matmul, "allow_tf32", True),
    "new TF32 switch": lambda: assigned(backends.cuda.matmul, "fp32_precision", "tf32"),
    "ieee convolutions": lambda: assigned(backends.cudnn.conv, "fp32_precision", "ieee"),
    "ieee everywhere": lambda: assigned(backends, "fp32_precision", "ieee"),
}


def readings():
    switches = backends, backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
    try:
        products = torch.get_float32_matmul_precision()
    except RuntimeError:
        products = "set the new way"
    return (
        [
            switch.fp32_precision
            for switch in (*switches, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn)
        ],
        (products, backends.cudnn.benchmark, backends.cudnn.enabled),
        (torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory),
        (torch.get_default_dtype(), torch.get_default_device()),
    )


def figures(module):
    network = certgsvd.trace(module, X)
    radii, bound = certgsvd.radius(network, X, norm="inf"), certgsvd.lipschitz(network, effort="fast")
    certgsvd.verify(radii.certificate(), network)
    svd = certgsvd.gsvd(network, effort="fast")
    shares = certgsvd.bias(svd, X).null_share
    return float(radii.radius), float(radii.attack_radius), bound.upper, bound.lower, *svd.sigma, *shares


@pytest.fixture(scope="module")
def usual():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 2)).eval()
    return module, figures(module)


@pytest.mark.parametrize("name", SETTINGS)
def test_other_settings_change_no_result_and_stay_as_they_were(name, usual):
    module, expected = usual
    with SETTINGS[name]():
        before = readings()
        found = figures(module)
        assert readings() == before
    assert min(found) > 0 and found == expected


def test_uninitialised_memory_is_found_though_the_caller_has_switched_its_filling_off():
    class Careless(nn.Module):
        def forward(self, x):
            return x + torch.empty(3)

    with (
        assigned(torch.utils.deterministic, "fill_uninitialized_memory", False),
        pytest.raises(InputError, match="uninitialised"),
    ):
        certgsvd.trace(Careless().eval(), X)


def test_a_black_box_runs_with_its_caller_s_default_device():
    seen = set()

    def function(x):
        seen.add(torch.get_default_device().type)
        return x

    with SETTINGS["default device"]():
        certgsvd.estimate(function, X, queries=20, held_out=0)
    assert seen == {"meta"}


def test_runs_that_overlap_restore_the_settings_after_the_last():
    before, started, may_end = readings(), threading.Event(), threading.Event()

    @standard_settings()
    def later():
        started.set()
        may_end.wait()

    thread = threading.Thread(target=later, daemon=True)
    with standard_settings():
        during = readings()
        thread.start()
        started.wait()
    between = readings()
    may_end.set()
    thread.join()
    assert between == during != before == readings()
