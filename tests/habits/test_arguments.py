"""The public calls take what a PyTorch user has at hand, and refuse the rest with InputError."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import certgsvd
from certgsvd import Domain, InputError, Property
from certgsvd.runs import job

FAST = {"effort": "fast"}


def test_a_module_gives_what_its_trace_gives(module, net, x, radii):
    assert torch.equal(certgsvd.radius(module, x, **FAST).radius, radii.radius)
    bound = certgsvd.lipschitz(module, x, domain=(0, 1), device=torch.device("cpu"), **FAST)
    assert bound.upper == certgsvd.lipschitz(net, domain=Domain(0, 1), **FAST).upper
    certgsvd.verify(bound.certificate(), module)
    ranges = certgsvd.output_range(module, example=x, domain=(x[0] - 0.01, x[0] + 0.01), **FAST)
    assert (ranges.low <= module(x[0])).all() and (module(x[0]) <= ranges.high).all()
    slopes = certgsvd.jacobian(module, x.numpy(), domain=None, **FAST)
    assert (slopes.low <= torch.func.jacrev(module)(x[0]) + 1e-6).all()
    claim = Property.of(module, (0, 1), example=x, safe=lambda _, y: y[0] <= 100)
    assert certgsvd.prove(module, claim) and certgsvd.testing.assert_certified(
        module, x, eps=1e-4, ignore_labels=True
    )


def test_each_sample_is_decided_at_its_own_eps(net, x, monkeypatch, tmp_path):
    monkeypatch.setattr(job, "chunk_size", lambda *_: 4)
    exact = certgsvd.radius(net, x, norm="inf")
    eps = torch.where(torch.arange(6) % 3 == 0, 1.5 * exact.attack_radius, 0.97 * exact.radius)
    labels = exact.label.clone()
    labels[1] = (labels[1] + 1) % 3
    found = certgsvd.radius(net, x, labels, norm="inf", eps=eps.tolist(), eps_only=True)
    assert found.status(eps) == ["falsified", "misclassified", "certified", "falsified", *["certified"] * 2]
    assert found.certified_accuracy(eps.numpy()) == 0.5 and found.verdict(eps, 0.5) == "proved"
    claim = certgsvd.verify(found.certificate(), net).document.claim
    assert claim.eps is None and [sample.eps for sample in claim.samples] == eps.tolist()
    certgsvd.report(found, tmp_path / "report.md")
    assert "**50%** (at each sample's own eps)" in (tmp_path / "report.md").read_text("utf-8")
    found.save(tmp_path / "each.cert")
    with pytest.raises(InputError, match="an eps for each sample"):
        certgsvd.testing.assert_no_regression(net, tmp_path / "each.cert", x, labels, norm="inf")


def test_an_eps_in_float32_does_not_round_the_radii(radii):
    above = radii.radius.float().nextafter(torch.tensor(torch.inf))
    assert "certified" not in radii.status(above) and set(radii.status(radii.radius)) == {"certified"}


WRONG = {
    "example=": lambda net, module, x: certgsvd.lipschitz(module),
    "only a module needs one": lambda net, module, x: certgsvd.lipschitz(net, torch.tensor([0, 1])),
    "did you mean eps": lambda net, module, x: certgsvd.radius(net, x, epsi=1),
    "6 numbers: one for each sample": lambda net, module, x: certgsvd.radius(net, x, eps=[1.0] * 4),
    "not for each input": lambda net, module, x: certgsvd.radius(net, x, eps=x.abs()),
    "positive number": lambda net, module, x: certgsvd.radius(net, x, eps=[1, 1, 1, 1, 1, 0]),
    "two corners": lambda net, module, x: certgsvd.lipschitz(net, domain=[(0, 1), (2, 3)]),
    "a pair (low, high)": lambda net, module, x: certgsvd.lipschitz(net, domain=(None, 1)),
    "the box must be real numbers": lambda net, module, x: certgsvd.lipschitz(net, domain=("a", "b")),
    "--within must be": lambda net, module, x: certgsvd.lipschitz(
        net, domain=Domain(center=x[0], within="1")
    ),
    "True or False, not 'no'": lambda net, module, x: certgsvd.load("model.pt2", trust_pickle="no"),
    "a sequence of whole numbers": lambda net, module, x: certgsvd.load("model.onnx", input_shape=784),
    "seed must be from 0": lambda net, module, x: certgsvd.jacobian(net, seed=-1),
    "3 outputs": lambda net, module, x: certgsvd.radius(net, x, classes=["ant"]),
    "no batch axis": lambda net, module, x: certgsvd.radius(module, x[0]),
    "pass x[None]": lambda net, module, x: net(x[0]),
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_argument_is_refused_with_its_cause(cause, net, module, x):
    with pytest.raises(InputError, match=re.escape(cause)):
        WRONG[cause](net, module, x)


def test_no_argument_of_any_call_gives_a_raw_error(net, module, x, radii, tmp_path):
    claim, stored = Property.of(net, (0, 1), label=0), radii.certificate()
    svd = certgsvd.gsvd(module, example=x, domain=(-20, 20), witnesses=False, **FAST)
    calls = [
        (certgsvd.radius, {"network": net, "x": x}),
        (certgsvd.lipschitz, {"network": net}),
        (certgsvd.jacobian, {"network": net}),
        (certgsvd.output_range, {"network": net, "domain": (0, 1)}),
        (certgsvd.prove, {"network": net, "claim": claim}),
        (certgsvd.verify, {"certificate": stored, "network": net}),
        (certgsvd.gsvd, {"network": net}),
        (certgsvd.anchored_gsvd, {"network": net, "domain": (0, 1)}),
        (certgsvd.spectra, {"network": net, "anchors": x}),
        (certgsvd.estimate, {"function": net, "x": x}),
        (certgsvd.guided_attack, {"function": net, "x": x}),
        (certgsvd.bias, {"svd": svd, "x": x}),
        (certgsvd.null_samples, {"svd": svd, "x": x, "samples": [0]}),
        (certgsvd.harden, {"module": module, "example": x, "data": x, "eps": 0.1}),
        (certgsvd.trace, {"module": module, "example_input": x}),
        (certgsvd.load, {"model": "model.onnx"}),
        (certgsvd.read_data, {"path": "data.npz", "shape": (4,)}),
        (certgsvd.read_property, {"path": "claim.vnnlib", "network": net}),
        (certgsvd.report, {"certificates": radii, "path": tmp_path / "report.md"}),
        (Property.of, {"network": net, "box": (0, 1), "label": 0}),
        (radii.verdict, {"eps": 0.1, "share": 1}),
        (radii.save, {"path": tmp_path / "radii.cert"}),
    ]
    for call, given in calls:
        for name in inspect.signature(call).parameters:
            for wrong in (object(), [None, "a"], {"a": None}):
                with pytest.raises(InputError):
                    call(**given | {name: wrong})
                    pytest.fail(f"{call.__name__} took {name}={wrong}")


def test_numpy_and_torch_scalars_count_as_numbers(net):
    bound = certgsvd.lipschitz(net, seed=np.int64(1), limit=torch.tensor(100.0), progress=None, **FAST)
    assert bound.verdict(np.float32(100)) == "proved"


def test_the_manual_imports_only_top_level_names():
    for page in (Path(certgsvd.__file__).parents[1] / "docs").glob("*.md"):
        assert not re.findall(r"(?:from|import) certgsvd\.(?!testing)", page.read_text("utf-8")), page.name
