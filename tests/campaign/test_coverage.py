"""The generator emits every op in the front ends' tables, so that a new op cannot miss the campaign."""

import numpy as np
import onnx
import pytest
import torch
from torch.overrides import TorchFunctionMode

from certgsvd.frontends.onnx.lowering import LOWERINGS
from certgsvd.frontends.pytorch.lowering import RULES, functional
from tests.campaign.generate import generate

SEEDS = range(2000)


@pytest.fixture(scope="module")
def specs():
    return [generate(np.random.default_rng(seed)) for seed in SEEDS]


def test_every_onnx_op_is_generated(specs):
    """Ops that only fold constants are not in this table: they never touch a computed tensor."""
    emitted = {node.op_type for spec in specs for node in onnx.load_from_string(spec.onnx_file).graph.node}
    assert set(LOWERINGS) - emitted == set()


class Calls(TorchFunctionMode):
    """Notes torch's functions, with what else decides their aten op."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, mode = function(*args, **kwargs or {}), (kwargs or {}).get("mode")
        index = args[1] if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) else None
        index = index[-1] if isinstance(index, tuple) else index
        idle = function is torch.Tensor.contiguous and result is args[0]
        self.seen.add((function, mode, mode and args[0].ndim, type(index), idle))
        return result


class SideBySide(torch.nn.Module):
    """Many steps in one export, which costs far less than an export of each model."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, operands):
        return [function(*own) for function, own in zip(self.functions, operands, strict=True)]


def distinct_steps(specs):
    """The function and operands of each step that calls something new."""
    calls = Calls()
    for spec in specs:
        values = [torch.ones(1, *spec.shape)]
        for step in spec.steps:
            operands = [
                *(values[source].contiguous() for source in step.inputs),
                *map(torch.tensor, step.weights),
            ]
            known = len(calls.seen)
            with calls:
                values.append(step.torch(*operands))
            if len(calls.seen) > known:
                yield step.torch, [operand.clone() for operand in operands]


def names_of(ops):
    return {op.__name__.partition(".")[0] for op in ops if getattr(op, "namespace", None) == "aten"}


def test_every_torch_op_is_generated(specs):
    """An op counts as the model writes it, and as the front end gets it once in-place ops are rewritten."""
    functions, operands = zip(*distinct_steps(specs), strict=True)
    program = torch.export.export(SideBySide(functions), (operands,), strict=False)
    emitted = names_of(node.target for form in (program, functional(program)) for node in form.graph.nodes)
    supported = names_of(op for op, rule in RULES.items() if rule.problem is None)
    assert supported - emitted == set()


def test_normalisation_and_users_rules_are_generated(specs):
    assert {tuple(spec.statistics) for spec in specs} == {(), ("mean",), ("std",), ("mean", "std")}
    assert {type(layer).__name__ for spec in specs[:500] for layer in spec.module.layers} == {"Bent", "Mixer"}
