"""What an option leaves out of a file is said by every command that takes it."""

import pytest

QUICK = "--effort", "fast"


@pytest.mark.parametrize("command", ["lipschitz", "gsvd", "radius", "bias", "pullback", "estimate"])
def test_a_vnnlib_property_is_not_taken_for_proved(here, run, answer, command):
    data = () if command in ("lipschitz", "gsvd") else ("data.npz",)
    budget = ("--queries", 200) * (command == "estimate")
    arguments = command, "net.onnx", *data, "--vnnlib", "box.vnnlib", *QUICK, *budget
    assert "output constraints were ignored" in answer(*arguments)["notes"][-1]
    assert "Only the input box of box.vnnlib" in run(*arguments).stdout


def test_a_limit_is_said_only_if_given(here, run):
    assert "The limit of 3 leaves out" in run("radius", "net.onnx", "data.npz", "--limit", 3, *QUICK).stdout
    assert "leaves out" not in run("radius", "net.onnx", "data.npz", *QUICK).stdout


def test_an_attack_names_its_rule_and_its_lack_of_labels(here, run):
    shown = run("attack", "net.onnx", "data.npy", "--limit", 2, "--queries", 200, "--task=classify").stdout
    assert "The class is the largest output" in shown and "No labels were used" in shown
