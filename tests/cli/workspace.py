"""A folder with one small file of every kind that a command reads."""

import numpy as np
import onnx
import safetensors.torch
import torch
from torch import nn

import certgsvd
from tests.frontends.onnx_models import make_model
from tests.prove import cases as properties

# The logits are the inputs, plus a shift.
X = np.float32([[0.5 + 0.03 * i, 0.45 - 0.02 * i][:: (-1) ** i] for i in range(12)])
Y = X.argmax(1)
BODY, WEIGHTS = "h = MatMul(x, w) y = Add(h, b)", {"w": np.eye(2, dtype=np.float32), "b": [0.01, 0.0]}
FACTORY = "model.py:build --input-shape 2"
TEXTS = {
    "model.py": "from torch import nn\ndef build():\n    return nn.Linear(2, 2)\n",
    "data.csv": "a,b\n" + "".join(f"{a:.2f},{b:.2f}\n" for a, b in X),
    "box.vnnlib": "".join(
        f"(declare-const X_{i} Real)\n(assert (>= X_{i} 0))\n(assert (<= X_{i} 1))\n" for i in (0, 1)
    ),
    "certgsvd.toml": '[models.net]\nmodel = "net.onnx"\ndata = "data.npz"\neffort = "fast"\n'
    'require = [{ lipschitz_baseline = "bound.cert", tolerance = 0.1 }]\n',
}


def fill(folder):
    for name, text in TEXTS.items():
        (folder / name).write_text(text)
    _models(folder)
    properties.fill(folder)
    tensors = {"x": torch.tensor(X), "y": torch.tensor(Y)}
    np.savez(folder / "data.npz", x=X, y=Y)
    np.save(folder / "data.npy", X)
    np.save(folder / "one.npy", X[0])
    torch.save(tensors, folder / "data.pt")
    safetensors.torch.save_file(tensors, folder / "data.safetensors")
    certgsvd.lipschitz(certgsvd.load(folder / "net.onnx"), effort="fast").save(folder / "bound.cert")


def _models(folder):
    onnx.save(make_model(BODY, ("N", 2), **WEIGHTS), folder / "net.onnx")
    apart = {"save_as_external_data": True, "location": "split.data", "size_threshold": 0}
    onnx.save(make_model(BODY, ("N", 2), **WEIGHTS), folder / "split.onnx", **apart)
    two = make_model(BODY, ("N", 2), w=WEIGHTS["w"])
    two.graph.input.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [2]))
    onnx.save(two, folder / "two.onnx")
    module = nn.Linear(2, 2)
    torch.save(module.state_dict(), folder / "weights.pt")
    torch.save(module.state_dict(), folder / "old.pth", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(module.state_dict(), folder / "weights.safetensors")
    torch.export.save(torch.export.export(module, (torch.zeros(1, 2),)), folder / "net.pt2")
    certgsvd.SVDNet((2,), (2,), 2, decoder=()).save(folder / "svdnet.safetensors")


def snapshot(folder):
    """Every name below the folder, with its content if it is a file."""
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in paths}
