"""How the time grows with the depth: a net against one ten times as deep, in one run.

python benchmarks/depth.py [--layers 20 200 2000]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import certgsvd

WIDTH = 16


def write_model(layers, path):
    """x ↦ x + relu(Wx + b), over and over, with weights so small that the output stays near the input."""
    rng, nodes, constants = np.random.default_rng(0), [], []
    for i in range(layers):
        for name, shape in ((f"w{i}", (WIDTH, WIDTH)), (f"b{i}", WIDTH)):
            constants.append(numpy_helper.from_array(rng.normal(0, 0.3 / layers, shape).astype("f"), name))
        nodes += [
            helper.make_node("Gemm", [f"x{i}", f"w{i}", f"b{i}"], [f"z{i}"]),
            helper.make_node("Relu", [f"z{i}"], [f"a{i}"]),
            helper.make_node("Add", [f"x{i}", f"a{i}"], [f"x{i + 1}"]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, ["N", WIDTH]) for i in (0, layers)
    )
    graph = helper.make_graph(nodes, "residual", [first], [last], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def measure(layers, folder):
    seconds = {}

    def timed(name, run, *arguments, **options):
        started = time.perf_counter()
        result = run(*arguments, **options)
        seconds[name] = time.perf_counter() - started
        return result

    write_model(layers, folder / "model.onnx")
    net = timed("load", certgsvd.load, folder / "model.onnx")
    bound = timed("lipschitz", certgsvd.lipschitz, net, effort="fast")
    timed("verify", certgsvd.verify, bound.certificate(), net)
    timed("gsvd", certgsvd.gsvd, net, effort="fast")
    timed("gsvd on a box", certgsvd.gsvd, net, domain=certgsvd.Domain(0, 1), effort="fast")
    timed("radius", certgsvd.radius, net, np.eye(4, WIDTH), norm="inf", effort="fast")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[20, 200, 2000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        before = measure(2, Path(folder))  # which also pays for the imports
        print("| Layers |", " | ".join(before), "|\n" + "|---" * (len(before) + 1) + "|")
        for row, layers in enumerate(options.layers):
            seconds = measure(layers, Path(folder))
            cells = [f"{s:.2f} s" + f" ({s / before[key]:.1f}×)" * bool(row) for key, s in seconds.items()]
            print(f"| {layers:,} |", " | ".join(cells), "|", flush=True)
            before = seconds


if __name__ == "__main__":
    main()
