"""The command line, the gate and the assertions each answer the question that was meant, or refuse."""

import json
from pathlib import Path

import numpy as np
import pytest

import certgsvd
from certgsvd import testing
from tests.gate import factories

FACTORIES = Path(factories.__file__).as_posix()
# Each lies 0.5 from s = 0 in L∞, and 0.75 from x₀ = 0.
X = np.float32([[0.75, 0.25], [-0.75, -0.25]])


@pytest.fixture(params=["command", "gate", "assertion"])
def ask(request, folder, run, gate):
    """Require every sample to be certified at eps in L∞. Gives the exit status, and all that was said."""

    def command(model, x, y, eps, options):
        flags = [f"--{k.replace('_', '-')}{'' if v is True else f'={v}'}" for k, v in options.items()]
        usual = "--input-shape", 2, "--norm", "inf", "--effort", "fast", "--min-certified", 1
        outcome = run("radius", model, folder / "data.npz", "--eps", eps, *usual, *flags)
        return outcome.exit_code, outcome.stdout + outcome.stderr

    def configured(model, x, y, eps, options):
        lines = {key: f"{key} = {json.dumps(value)}" for key, value in options.items()}
        own = [lines.pop(key) for key in ("arithmetic", "ignore_labels") if key in lines]
        wanted = ", ".join(["min_certified = 1", f"eps = {eps}", 'norm = "inf"', *own])
        head = f'[models.m]\nmodel = "{model}"\ninput_shape = [2]\ndata = "data.npz"\neffort = "fast"'
        status, (result,) = gate("\n".join([head, *lines.values(), f"require = {{ {wanted} }}"]))
        return status, result["message"]

    def assertion(model, x, y, eps, options):
        try:
            network = certgsvd.load(model, input_shape=(2,), untrained=options.pop("untrained", False))
            found = testing.assert_certified(network, x, y, eps=eps, norm="inf", effort="fast", **options)
        except AssertionError as failure:
            return 1, str(failure)
        except certgsvd.InputError as refusal:
            return 2, str(refusal)
        return 0, found.message

    def asked(factory, y, eps, x=X, **options):
        np.savez(folder / "data.npz", x=x, **({} if y is None else {"y": y}))
        way = {"command": command, "gate": configured, "assertion": assertion}[request.param]
        return way(f"{FACTORIES}:{factory}", x, y, eps, options)

    return asked


@pytest.mark.parametrize(
    ("factory", "threshold", "y"),
    [("complement", 0.5, [0, 1]), ("percentage", 50, [1, 0]), ("price", 200, [1, 0])],
)
def test_one_output_needs_its_threshold(ask, factory, threshold, y):
    status, said = ask(factory, None, 0.1, ignore_labels=True)
    assert status == 2 and "threshold" in said
    status, said = ask(factory, y, 0.4, threshold=threshold)
    assert status == 0 and f"exceeds {threshold}" in said
    assert "all inputs, in exact and float32 arithmetic" in said and "Labels were given" in said
    assert ask(factory, y, 0.51, threshold=threshold)[0] == 1


def test_several_sigmoids_need_their_task(ask):
    status, said = ask("tags", [0, 0], 1)
    assert status == 2 and "multilabel" in said
    status, said = ask("tags", [[1, 1], [1, 0]], 0.7, task="multilabel")
    assert status == 0 and "each label is 1" in said
    assert ask("tags", [[1, 1], [1, 0]], 0.8, task="multilabel")[0] == 1
    assert ask("tags", [[1, 1], [1, 1]], 0.1, task="multilabel")[0] == 1


def test_a_regression_needs_its_tolerance_and_no_labels(ask, request):
    key = "tolerance" if request.node.callspec.id == "command" else "output_tolerance"
    targets = [201.5, 198.7]
    status, said = ask("price", targets, 0.1, task="regression")
    assert status == 2 and "tolerance" in said
    status, said = ask("price", targets, 0.49, task="regression", **{key: 1.0})
    assert status == 0 and "move by more than 1 from" in " ".join(said.split())
    assert ask("price", targets, 0.51, task="regression", **{key: 1.0})[0] == 1


def test_the_arithmetic_follows_the_model(ask):
    x = np.float32([[2000, 2000]])
    status, said = ask("half", [1], 0.01, x)
    assert status == 1 and "exact and float16 arithmetic" in said
    status, said = ask("half", [1], 0.01, x, arithmetic="real")
    assert status == 0 and "exact arithmetic only" in said


@pytest.mark.parametrize(("arithmetic", "name"), [("tf32", "TF32"), ("bfloat16", "bfloat16")])
def test_another_arithmetic_is_named(ask, arithmetic, name):
    status, said = ask("constant", [0, 0], 0.1, arithmetic=arithmetic)
    assert status == 0 and f"exact and {name} arithmetic" in said


def test_a_constant_model_passes_only_if_labels_are_waived(ask):
    status, said = ask("constant", None, 0.1)
    assert status == 2 and "no labels" in said and "ignore_labels" in said.replace("-", "_")
    assert ask("constant", [0, 1], 0.1)[0] == 1
    for y in (None, [0, 1]):
        status, said = ask("constant", y, 0.1, ignore_labels=True)
        assert status == 0 and "No labels were used" in said and "classified" not in said


def test_random_weights_must_be_meant(ask):
    status, said = ask("unweighted", None, 1e-9, ignore_labels=True)
    assert status == 2 and "untrained" in said
    assert ask("unweighted", None, 1e-9, ignore_labels=True, untrained=True)[0] == 0


def test_a_requirement_overrides_the_models_threshold(gate, folder):
    np.savez(folder / "data.npz", x=X, y=[1, 0])
    head = f'[models.m]\nmodel = "{FACTORIES}:price"\ninput_shape = [2]\ndata = "data.npz"\nthreshold = 200\n'
    _, results = gate(head + "require = [{ min_radius = 0.1 }, { min_radius = 0.1, threshold = 0 }]")
    assert [result["verdict"] for result in results] == ["proved", "refuted"]
    assert "threshold 0" in results[1]["requirement"] and "200" in results[0]["rule"]


@pytest.mark.parametrize(
    ("factory", "way_out"),
    [("percentage", "--threshold=50"), ("price", "--threshold=200"), ("tags", "--task=classify")],
)
def test_an_attack_guesses_no_rule(run, folder, factory, way_out):
    np.save(folder / "x.npy", X)
    command = "attack", f"{FACTORIES}:{factory}", folder / "x.npy", "--input-shape=2", "--queries=200"
    refused = run(*command)
    assert refused.exit_code == 2 and way_out.partition("=")[0] in refused.stderr
    assert run(*command, way_out).exit_code == 0
