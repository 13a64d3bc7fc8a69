"""Runs the original model in onnxruntime."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.faults import raise_if_no_memory
from certgsvd.frontends.independence import first_mixing, trial_batches
from certgsvd.frontends.onnx.model_file import STANDARD_DOMAINS, nodes_within, opset_of, tensors_of
from certgsvd.frontends.onnx.signature import Signature

ONLY_FATAL_MESSAGES = 4
# Every onnxruntime that we support reads this version, and later ones add only types that we refuse.
IR_VERSION = 10
PARTLY_IMPLEMENTED_TYPES = (TensorProto.DOUBLE, TensorProto.BFLOAT16)
UNROUNDED = "certgsvd/unrounded/"

# For a program that imported onnxruntime before certgsvd could set ORT_DISABLE_TELEMETRY.
onnxruntime.disable_telemetry_events()


class Runtime:
    """The model as a function from (samples, ...) to (samples, outputs). It takes the model over."""

    def __init__(self, model: onnx.ModelProto, signature: Signature, file: str) -> None:
        self.model, self.signature, self.file = model, signature, file
        self.dtype = signature.dtype
        _make_portable(model)
        # onnxruntime lacks most kernels for bfloat16 and some for float64: a float32 copy stands in.
        if self.dtype == torch.bfloat16 or (self.dtype == torch.float64 and not _loads(model, file)):
            _retype_to_float32(model)
            self.dtype = torch.float32
        self._session = _session(model, file)
        narrowed = any(
            a.name == "to" and a.i == TensorProto.FLOAT for n in model.graph.node for a in n.attribute
        )
        self.precision = torch.float32 if narrowed and self.dtype == torch.float64 else self.dtype
        self.batch = signature.batch or (None if self._takes_two_samples() else 1)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """Of the smallest batch with several samples, where the model takes one."""
        return self.signature.shape(self.batch or 2)

    def __call__(self, x: Tensor) -> Tensor:
        size = self.batch or len(x)
        filled = torch.cat([x, x[:1].expand(-len(x) % size, *x.shape[1:])])
        outputs = [self.run(self._session, part)[0] for part in filled.split(size)]
        if outputs[0].size % size:
            raise InputError(
                f"{self.file} does not give each sample its own output; export it for one sample"
            )
        return torch.from_numpy(np.stack(outputs)).reshape(len(filled), -1)[: len(x)]

    def run(self, session: onnxruntime.InferenceSession, x: Tensor) -> list[np.ndarray]:
        feed = x.to(self.dtype).reshape(self.signature.shape(len(x))).contiguous().numpy()
        try:
            return session.run(None, {self.signature.name: feed})
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise _cannot_run(self.file, error) from error

    def _takes_two_samples(self) -> bool:
        """False for a model that leaves its batch open but has a batch of one written into a layer."""
        try:
            self.run(self._session, torch.zeros(self.signature.shape(2)))
        except InputError:
            return False
        return True


def own_runtime(model: onnx.ModelProto, signature: Signature, file: str) -> Runtime:
    """A runtime whose float32 stand-in rounds each result that the model has in bfloat16."""
    if signature.dtype != torch.bfloat16:
        return Runtime(model, signature, file)
    typed = onnx.shape_inference.infer_shapes(model).graph
    narrow = {
        entry.name
        for entry in (*typed.value_info, *typed.output)
        if entry.type.tensor_type.elem_type == TensorProto.BFLOAT16
    }
    _retype_to_float32(model)
    nodes = _rounding(UNROUNDED + signature.name, signature.name)
    model.graph.input[0].name = UNROUNDED + signature.name
    for node in map(copy.deepcopy, model.graph.node):
        nodes.append(node)
        for position, name in enumerate(list(node.output)):
            if name in narrow:
                node.output[position] = UNROUNDED + name
                nodes += _rounding(UNROUNDED + name, name)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return Runtime(model, replace(signature, name=UNROUNDED + signature.name, dtype=torch.float32), file)


def _rounding(source: str, target: str) -> list[onnx.NodeProto]:
    between = f"{source}/bfloat16"
    return [
        helper.make_node("Cast", [source], [between], to=TensorProto.BFLOAT16),
        helper.make_node("Cast", [between], [target], to=TensorProto.FLOAT),
    ]


def mixing_layer(runtime: Runtime, layer_names: Mapping[str, str]) -> str | None:
    """The first layer, if any, with an entry that depends on two samples of a batch."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(runtime.model)
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in layer_names)
    session = _session(exposed, runtime.file)
    results = (runtime.run(session, batch) for batch in trial_batches(runtime.batch_shape, torch.float32))
    return first_mixing(zip(layer_names.values(), *results, strict=True))


def _session(model: onnx.ModelProto, file: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ONLY_FATAL_MESSAGES
    options.intra_op_num_threads = torch.get_num_threads()
    # The replay is against the model as it is written, not as onnxruntime would rewrite it.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise _cannot_run(file, error) from error


def _loads(model: onnx.ModelProto, file: str) -> bool:
    try:
        _session(model, file)
    except InputError:
        return False
    return True


def _cannot_run(file: str, error: Exception) -> InputError:
    raise_if_no_memory(error)
    reason = " ".join(str(error).split())[-300:]
    return InputError(
        f"onnxruntime cannot run {file}, so its import cannot be checked; export it in float32, with "
        f"an opset that onnxruntime supports ({reason})"
    )


def _make_portable(model: onnx.ModelProto) -> None:
    """Declare the oldest opset that means the same, since onnxruntime lags behind the onnx package."""
    nodes = [inner for node in model.graph.node for inner in nodes_within(node)]
    opset, domains = opset_of(model), {node.domain for node in nodes}.difference(STANDARD_DOMAINS)
    known = {
        node.op_type for node in nodes if node.domain not in domains and onnx.defs.has(node.op_type, opset)
    }
    versions = [onnx.defs.get_schema(op, opset).since_version for op in known]
    others = [(entry.domain, entry.version) for entry in model.opset_import if entry.domain in domains]
    model.ClearField("opset_import")
    for domain, version in [("", max([8, *versions])), *others]:
        model.opset_import.add(domain=domain, version=version)
    model.ir_version = IR_VERSION
    # Shapes noted at export need not hold for this input shape.
    model.graph.ClearField("value_info")
    model.graph.output[0].ClearField("type")


def _retype_to_float32(model: onnx.ModelProto) -> None:
    for tensor in tensors_of(model.graph):
        if tensor.data_type in PARTLY_IMPLEMENTED_TYPES:
            with np.errstate(over="ignore"):
                values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i in PARTLY_IMPLEMENTED_TYPES:
                attribute.i = TensorProto.FLOAT
    declared = model.graph.input[0].type.tensor_type
    if declared.elem_type in PARTLY_IMPLEMENTED_TYPES:
        declared.elem_type = TensorProto.FLOAT
