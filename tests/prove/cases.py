"""Small models whose outputs have closed forms, and properties of them in VNN-LIB."""

import numpy as np

import certgsvd
from tests.frontends.onnx_models import make_model

SQUARE = [(-1, 1), (-1, 1)]
# y₁ = x₀ − x₁, and y₀ = |x₀ + x₁| − |x₀| − |x₁|. On the square y₀ ≤ 0, which bounds show only after splits.
TRIANGLE = "h = MatMul(x, v) r = Relu(h) y = MatMul(r, w)"
WEIGHTS = {
    "v": np.float32([[1, -1, 1, -1, 0, 0], [1, -1, 0, 0, 1, -1]]),
    "w": np.float32([[1, 0], [1, 0], [-1, 1], [-1, -1], [-1, -1], [-1, 1]]),
}
TRUE = "(or (and (>= Y_0 0.05)) (and (>= Y_1 2.05)) (and (<= Y_0 -1.5) (>= Y_1 -0.5) (<= Y_1 0.5)))"
FALSE = "(or (and (>= Y_0 0.05)) (and (<= Y_0 -1.5) (>= Y_1 1)))"
# Only float32's worst case keeps this from a proof.
CLOSE = "(>= Y_1 2.000000001)"


def triangle(x):
    first, second = x
    return [abs(first + second) - abs(first) - abs(second), first - second]


def write_model(path, body=TRIANGLE, inputs=2, **weights):
    path.write_bytes(make_model(body, ("N", inputs), **(weights or WEIGHTS)).SerializeToString())
    return path


def vnnlib(unsafe, box=SQUARE, outputs=2):
    names = [f"X_{i}" for i in range(len(box))] + [f"Y_{i}" for i in range(outputs)]
    lines = [f"(declare-const {name} Real)" for name in names]
    lines += [f"(assert (>= X_{i} {low})) (assert (<= X_{i} {high}))" for i, (low, high) in enumerate(box)]
    return "\n".join([*lines, f"(assert {unsafe})\n"])


def stated(folder, network, unsafe, box=SQUARE):
    (path := folder / "stated.vnnlib").write_text(vnnlib(unsafe, box, network.output_size))
    return certgsvd.read_property(path, network)


def fill(folder):
    write_model(folder / "triangle.onnx")
    for name, unsafe in {"true": TRUE, "false": FALSE, "close": CLOSE}.items():
        (folder / f"{name}.vnnlib").write_text(vnnlib(unsafe))
