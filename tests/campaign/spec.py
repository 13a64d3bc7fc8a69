"""One description of a model, from which come an ONNX file, a torch module and an exact oracle."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import mpmath
import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from tests.campaign.exact import fractions

# Operands that were attributes before some opset.
FORMER_ATTRIBUTES = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes")),
    "TopK": (10, ("k",)),
    "Upsample": (9, ("scales",)),
}


@dataclass(frozen=True)
class Step:
    """Each form takes the inputs and then the weights; `onnx` takes a Writer before them."""

    name: str
    inputs: tuple[int, ...]
    weights: tuple[np.ndarray, ...]
    torch: Callable
    onnx: Callable
    exact: Callable


class Writer:
    """Appends ONNX nodes. A list among the operands becomes an int64 constant, a number a float32 one."""

    def __init__(self, opset, constant_nodes=False):
        self.opset, self.constant_nodes, self.nodes, self.constants = opset, constant_nodes, [], []

    def __call__(self, op, *operands, outputs=1, **attributes):
        since, former = FORMER_ATTRIBUTES.get(op, (0, ()))
        if self.opset < since:
            attributes |= {name: _attribute(name, x) for name, x in zip(former, operands[1:], strict=False)}
            operands = operands[0], *operands[1 + len(former) :]
        inputs = [self._name(x) for x in operands]
        names = [f"{op}_{len(self.nodes)}_{slot}" for slot in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def fits_opset(self):
        """Whether the opset has every op so far, with its operands and attributes."""
        for node in self.nodes:
            if not onnx.defs.has(node.op_type, self.opset):
                return False
            schema = onnx.defs.get_schema(node.op_type, self.opset)
            if len(node.input) > schema.max_input or {a.name for a in node.attribute} - {*schema.attributes}:
                return False
        return True

    def with_axes(self, op, x, axes, since, **attributes):
        """An op whose axes moved from an attribute to an input in opset `since`."""
        if self.opset >= since:
            return self(op, x, list(axes), **attributes)
        return self(op, x, axes=list(axes), **attributes)

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.int64 if isinstance(operand, list) else np.float32)
        if self.constant_nodes:
            return self("Constant", value=numpy_helper.from_array(operand))
        self.constants.append(numpy_helper.from_array(operand, f"constant_{len(self.constants)}"))
        return self.constants[-1].name


def _attribute(name, operand):
    if name == "k":
        return operand[0]
    return np.asarray(operand, np.int64 if isinstance(operand, list) else np.float32).tolist()


class Module(torch.nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.wiring = [(step.torch, step.inputs) for step in steps]
        self.layers = torch.nn.ModuleList(s.torch for s in steps if isinstance(s.torch, torch.nn.Module))
        self.names = [[f"weight_{i}_{j}" for j in range(len(step.weights))] for i, step in enumerate(steps)]
        for names, step in zip(self.names, steps, strict=True):
            for name, weight in zip(names, step.weights, strict=True):
                self.register_parameter(name, torch.nn.Parameter(torch.tensor(weight), False))

    def forward(self, x):
        return self.values(x)[-1]

    def values(self, x):
        values = [x]
        for (function, inputs), names in zip(self.wiring, self.names, strict=True):
            weights = (getattr(self, name) for name in names)
            values.append(function(*(values[source] for source in inputs), *weights))
        return values


@dataclass
class Spec:
    """Value 0 is the input and value i the result of step i − 1. A classifier names its `logits`."""

    family: str
    shape: tuple[int, ...]
    steps: list[Step]
    opset: int
    batch: int | str
    logits: int | None = None
    # An input at which a narrow spike changes the class, and the spike's width.
    planted: tuple[np.ndarray, float] | None = None
    constant_nodes: bool = False
    # The front ends' `mean` and `std`. With either, step 0 is that normalisation, which the models lack.
    statistics: dict = field(default_factory=dict)
    _known: dict = field(default_factory=dict)

    def __str__(self):
        steps = ", ".join(f"{step.name}{list(step.inputs)}" for step in self.steps)
        return f"{self.family} {self.shape}, opset {self.opset}, batch {self.batch}: {steps}"

    @cached_property
    def module(self):
        return Module(self.steps).eval()

    @property
    def bare_module(self):
        """What the torch front end gets."""
        if not self.statistics:
            return self.module
        return Module([replace(self.steps[0], torch=lambda x: x), *self.steps[1:]]).eval()

    @cached_property
    def _double(self):
        return copy.deepcopy(self.module).double()

    def estimate(self, points, value=-1):
        """A value in float64, from flat points to flat rows. It guides searches and decides nothing."""
        return self._double.values(points.reshape(-1, *self.shape))[value].reshape(len(points), -1)

    @cached_property
    def onnx_file(self):
        writer, names = Writer(self.opset, self.constant_nodes), ["x"]
        for step in self.steps:
            names.append(step.onnx(writer, *(names[source] for source in step.inputs), *step.weights))
        source = helper.make_tensor_value_info("x", TensorProto.FLOAT, [self.batch, *self.shape])
        result = helper.make_tensor_value_info(names[-1], TensorProto.FLOAT, None)
        graph = helper.make_graph(writer.nodes, "random", [source], [result], writer.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    @cached_property
    def _session(self):
        """With onnxruntime's fusions switched on, as a model is deployed."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        return onnxruntime.InferenceSession(self.onnx_file, options, providers=["CPUExecutionProvider"])

    def in_float32(self, runtime, points):
        x = points.float().reshape(-1, *self.shape)
        if runtime == "torch":
            return self.module(x).reshape(len(x), -1)
        x = self.steps[0].torch(x) if self.statistics else x
        batches = x.split(1 if self.batch == 1 else len(x))
        results = [self._session.run(None, {"x": batch.numpy()})[0] for batch in batches]
        return torch.tensor(np.concatenate(results)).reshape(len(x), -1)

    @cached_property
    def exact_weights(self):
        return [[fractions(weight) for weight in step.weights] for step in self.steps]

    def exactly(self, point, value=-1):
        """A value at one flat point of fractions."""
        key = mpmath.mp.prec, *point
        if key not in self._known:
            values = [point.reshape(1, *self.shape)]
            for step, weights in zip(self.steps, self.exact_weights, strict=True):
                values.append(step.exact(*(values[source] for source in step.inputs), *weights))
            self._known[key] = values
        return self._known[key][value].reshape(-1)
