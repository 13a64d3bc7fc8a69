"""Small ONNX models for tests, written in ONNX's own text format."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import torch
from onnx import numpy_helper

from certgsvd.frontends.onnx import load_onnx


def make_model(body, shape, opset=21, element="float", **constants):
    """A model from x to y. A tuple among the constants is the shape of a random float32 weight."""
    sizes = ",".join(map(str, shape))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> '
        f"model ({element}[{sizes}] x) => ({element}[] y) {{ {body} }}"
    )
    random = np.random.default_rng(0)
    for name, value in constants.items():
        array = (
            random.normal(size=value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        )
        if isinstance(value, float | list) and array.dtype == np.float64:
            array = array.astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def load(model, folder, **options):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return load_onnx(path, **options)


def assert_matches_onnxruntime(network, model):
    """Runs onnxruntime apart from the front end, on an input that the replay has not seen."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    x = 3 * torch.randn(1, *network.input_shape)
    (expected,) = session.run(None, {"x": x.numpy()})
    assert network.graph.output.shape == expected.shape
    np.testing.assert_allclose(network(x).numpy().ravel(), expected.ravel(), rtol=1e-4, atol=1e-4)
