"""Reads the text format .nnet, in which the ACAS Xu networks are published, as an ONNX model."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from certgsvd.core.errors import InputError

OPSET = 17
# The tensors that --input and --output-name can choose, and the names of the inputs' limits.
NORMALIZED_INPUT, NORMALIZED_OUTPUT = "normalized_input", "normalized_output"
LIMITS = ("minimums", "maximums")


class _Lines:
    """The lines that are neither empty nor comments, as rows of numbers."""

    def __init__(self, text: str) -> None:
        stripped = ((number, line.strip().rstrip(", \t")) for number, line in enumerate(text.splitlines(), 1))
        self.rest: Iterator[tuple[int, str]] = (
            (number, line) for number, line in stripped if line and not line.startswith("//")
        )

    def numbers(self, count: int, what: str, infinite: bool = False) -> list[float]:
        if (found := next(self.rest, None)) is None:
            raise InputError(f"it ends before {what}; copy it again")
        number, line = found
        try:
            values = [float(cell) for cell in line.split(",")]
        except ValueError:
            values = []
        if len(values) != count or not all(math.isfinite(v) or (infinite and math.isinf(v)) for v in values):
            raise InputError(
                f"line {number} must hold {what}: {count:,} finite numbers, with commas between them and "
                f"points in them. It begins {line[:40]!r}"
            )
        return values

    def counts(self, count: int, what: str) -> list[int]:
        values = self.numbers(count, what)
        if not all(value >= 1 and value.is_integer() for value in values):
            raise InputError(f"{what} must be whole numbers, 1 or more")
        return list(map(int, values))


def as_onnx(content: bytes) -> onnx.ModelProto:
    """x is clipped to its limits and normalised, goes through ReLU layers, and is scaled back, in float64."""
    lines = _Lines(content.decode("utf-8-sig", errors="replace"))
    layers, inputs, outputs, _ = lines.counts(4, "the numbers of layers, inputs, outputs and the widest size")
    sizes = lines.counts(layers + 1, "the layers' sizes")
    if (sizes[0], sizes[-1]) != (inputs, outputs):
        raise InputError(
            f"its layers' sizes do not start with {inputs} inputs and end with {outputs} outputs"
        )
    if lines.numbers(1, "the flag of symmetry") != [0]:
        raise InputError("its flag of symmetry is not 0, which readers take in different ways; clear it")
    low, high = (lines.numbers(inputs, f"the inputs' {name}", infinite=True) for name in LIMITS)
    means, ranges = (
        lines.numbers(inputs + 1, f"the inputs' and the output's {n}") for n in ("means", "ranges")
    )
    if any(least > most for least, most in zip(low, high, strict=True)) or not all(ranges):
        raise InputError("an input's minimum lies above its maximum, or a range is 0; repair the header")
    nodes: list[onnx.NodeProto] = []
    weights: list[TensorProto] = []

    def add(op: str, name: str, constants: dict[str, object], **attributes: Any) -> None:
        weights.extend(numpy_helper.from_array(np.array(v, np.float64), key) for key, v in constants.items())
        operands = [nodes[-1].output[0] if nodes else "input", *constants]
        nodes.append(helper.make_node(op, operands, [name], name, **attributes))

    add("Max", "clip_below", {LIMITS[0]: low})
    add("Min", "clip_above", {LIMITS[1]: high})
    add("Sub", "centered_input", {"input_means": means[:-1]})
    add("Div", NORMALIZED_INPUT, {"input_ranges": ranges[:-1]})
    for layer, (before, width) in enumerate(itertools.pairwise(sizes), 1):
        matrix = [lines.numbers(before, f"a row of layer {layer}'s weights") for _ in range(width)]
        biases = [lines.numbers(1, f"a bias of layer {layer}")[0] for _ in range(width)]
        name = f"layer{layer}" if layer < layers else NORMALIZED_OUTPUT
        add("Gemm", name, {f"weight{layer}": matrix, f"bias{layer}": biases}, transB=1)
        if layer < layers:
            add("Relu", f"relu{layer}", {})
    if surplus := next(lines.rest, None):
        raise InputError(f"line {surplus[0]} follows the last layer; check the sizes in the header")
    add("Mul", "scaled_output", {"output_range": ranges[-1]})
    add("Add", "output", {"output_mean": means[-1]})
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["batch", size])
        for name, size in (("input", inputs), ("output", outputs))
    )
    graph = helper.make_graph(nodes, "nnet", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def input_limits(graph: onnx.GraphProto) -> tuple[list[float], list[float]] | None:
    """Of such a model, unless its clipping has been cut off."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    if not all(name in stored for name in LIMITS):
        return None
    low, high = (numpy_helper.to_array(stored[name]).tolist() for name in LIMITS)
    return low, high
