"""Small runs of every command that can use a GPU, on models that hold every op between them."""

import contextlib
import io
import json

import numpy as np
import torch
import typer.main

import certgsvd
from certgsvd.cli import app
from tests.frontends.onnx_models import make_model
from tests.prove import cases as properties

COMMANDS = typer.main.get_command(app)
SHAPE = (1, 6, 6)

# Each model's nodes in ONNX's text form, and the shapes of its weights.
MODELS = {
    "conv": (
        """a = Conv<pads=[1,1,1,1]>(x, k1, b1) r = Relu(a)
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(r, k2) s = Relu(c)
        f = Flatten(s) y = Gemm(f, w, b)""",
        {"k1": (2, 1, 3, 3), "b1": (2,), "k2": (2, 2, 3, 3), "w": (18, 3), "b": (3,)},
    ),
    "mixed": (
        """a = ConvTranspose(x, k) h = HardSwish(a) p = MaxPool<kernel_shape=[3,3], strides=[2,2]>(h)
        t = Transpose<perm=[0,1,3,2]>(p) n = LayerNormalization(t, g) e = Gelu(n) s = Softmax(n)
        m = MatMul(s, e) u = Mul(m, n) v = Add(u, p) j = Concat<axis=1>(v, e)
        f = Flatten(j) y = MatMul(f, w)""",
        {"k": (1, 1, 2, 2), "g": (3,), "w": (18, 3)},
    ),
}

FAST = "--effort fast"
TRAINABLE = "tests.training.models:mlp --input-shape 2 --untrained"
BOX = "--box 0 1"
CASES = {
    "lipschitz": f"lipschitz conv.onnx {FAST} -o bound.cert",
    "lipschitz on a box": f"lipschitz mixed.onnx {BOX} {FAST} -o box.cert",
    "lipschitz with pins": f"lipschitz conv.onnx --vnnlib pins.vnnlib {FAST} -o pins.cert",
    "gsvd": f"gsvd conv.onnx {BOX} {FAST} -o gsvd.cert",
    "spectrum": f"spectrum conv.onnx conv.npz --limit 1 --radii 0.5 {FAST}",
    "gsvd by gains": f"gsvd mixed.onnx {BOX} --construction gains {FAST}",
    "radius in L2": f"radius conv.onnx conv.npz --limit 2 {BOX} {FAST} -o l2.cert",
    "radius in L∞": f"radius mixed.onnx mixed.npz --limit 2 --norm inf --eps 1e-4 --eps-only {FAST}",
    "radius with slopes": "radius conv.onnx conv.npz --limit 1 --norm inf --splitting 0 -o slopes.cert",
    "regression": f"radius conv.onnx conv.npz --limit 1 --task regression --tolerance 0.1 {FAST} -o d.cert",
    "prove": "prove triangle.onnx true.vnnlib -o property.cert",
    "verify a property": "verify property.cert triangle.onnx",
    "range": "range conv.onnx --box 0.4 0.5 --gap 0.1 -o range.cert",
    "jacobian": f"jacobian mixed.onnx --vnnlib pins.vnnlib {FAST} -o jacobian.cert",
    "lipschitz by splitting": "lipschitz conv.onnx --vnnlib pins.vnnlib --norm inf -o split.cert",
    "verify a bound": "verify box.cert mixed.onnx",
    "verify a GSVD": "verify gsvd.cert conv.onnx",
    "verify radii": "verify slopes.cert conv.onnx",
    "check": "check certgsvd.toml",
    "harden": f"harden {TRAINABLE} points.npz --eps 0.01 --epochs 2 --held-out-count 1 {FAST} -o hardened.pt",
    "estimate": f"estimate conv.onnx conv.npz --queries 50 {FAST}",
    "bias": "bias svdnet.safetensors conv.npz",
    "pullback": "pullback svdnet.safetensors conv.npz --columns 2 --refine 1",
}

GATE = """[models.conv]
model = "conv.onnx"
effort = "fast"
device = "{device}"
require = [{{ max_lipschitz = 1e6 }}]
"""


def commands_with_a_device():
    """`check` reads its device from the configuration."""
    options = {
        name: [option.name for option in command.params] for name, command in COMMANDS.commands.items()
    }
    return {name for name in options if "device" in options[name]} | {"check"}


def fill(folder):
    random = np.random.default_rng(0)
    x = random.uniform(0.1, 0.9, (8, *SHAPE)).astype(np.float32)
    for name, (body, shapes) in MODELS.items():
        weights = {key: random.normal(0, 0.5, shape).astype(np.float32) for key, shape in shapes.items()}
        (folder / f"{name}.onnx").write_bytes(make_model(body, ("N", *SHAPE), **weights).SerializeToString())
        labels = certgsvd.load(folder / f"{name}.onnx")(torch.from_numpy(x)).argmax(1)
        np.savez(folder / f"{name}.npz", x=x, y=labels.numpy())
    np.savez(folder / "points.npz", x=x[:, 0, 0, :2])
    properties.fill(folder)
    ends = [(0, 1)] * 2 + [(0.1, 0.1)] * 34
    (folder / "pins.vnnlib").write_text(
        "".join(f"(declare-const X_{i} Real)(assert (<= {a} X_{i} {b}))" for i, (a, b) in enumerate(ends))
    )
    certgsvd.SVDNet((8,), SHAPE, 3, decoder=()).save(folder / "svdnet.safetensors")


def run(line, folder, device):
    """The command's JSON document. It must succeed."""
    arguments = [*line.split(), "--json"]
    if arguments[0] == "check":
        (folder / "certgsvd.toml").write_text(GATE.format(device=device))
    else:
        arguments += ["--device", device]
    answer, complaint = io.StringIO(), io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(answer), contextlib.redirect_stderr(complaint):
        status = COMMANDS.main(arguments, standalone_mode=False)
    assert status == 0, f"{line}\n{answer.getvalue()}\n{complaint.getvalue()}"
    return json.loads(answer.getvalue())


def verifications():
    """The command that verifies each certificate that the cases write."""
    lines = (line.split() for line in CASES.values() if line.endswith(".cert"))
    return [f"verify {words[-1]} {words[1]}" for words in lines]
