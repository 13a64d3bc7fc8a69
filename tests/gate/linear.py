"""f(x) = gain·x on the plane. Its constant is the gain, and a sample's L∞ radius is |x₀ − x₁|/2."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# L∞ radii 0.5, 1, 1.5 and 0: the last is misclassified, and lies 2 from the boundary.
SAMPLES = np.float32([[1, 0], [0, 2], [3, 0], [4, 0]])
LABELS = np.int64([0, 1, 0, 1])
HEAD = '[models.net]\nmodel = "net.onnx"\ndata = "data.npz"\neffort = "fast"\n'


def write_model(path, gain=2.0, shift=0.0):
    weights = {"w": gain * np.eye(2), "b": [-gain * shift, 0]}
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2]) for name in "xy")
    constants = [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()]
    graph = helper.make_graph([helper.make_node("Gemm", ["x", "w", "b"], ["y"])], "net", [x], [y], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def requiring(*requirements, head=HEAD):
    return f"{head}require = [{', '.join(f'{{ {text} }}' for text in requirements)}]\n"
