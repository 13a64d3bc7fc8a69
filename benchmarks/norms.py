"""ResNet-18's proved convolution norms against float64 svdvals on every frequency.

python benchmarks/norms.py [MODEL]
"""

import resource
import sys
import time

import torch

import certgsvd
from certgsvd.core.graph import kernels, linear
from certgsvd.core.graph.ops import Affine, Conv
from certgsvd.core.rigor.symbols import half_spectrum, phases
from certgsvd.search.ellipsoids.matrices import block_bounds


def by_svdvals(nodes):
    """The same blocks, with BatchNorm merged and conjugates left out, and no proof."""
    conv, weight = nodes[0], nodes[0].op.weight
    if len(nodes) > 1 and isinstance(nodes[1].op, Affine):
        weight = weight * linear.gain(nodes[1].op).view(-1, 1, 1, 1)
    taps = kernels.taps_of(weight, conv.op.groups)
    taps, offsets = kernels.without_stride(taps, kernels.offsets_of(conv.op), conv.op.stride)
    grid = kernels.least_grid(conv) if len(offsets) > 1 else (1, 1)
    taps = taps.to(torch.complex128)
    return max(
        float(torch.linalg.svdvals(torch.tensordot(phases(chunk, offsets, grid), taps, 1)).max())
        for chunk in half_spectrum(grid).split(16)
    )


def main(model="timm:resnet18.a1_in1k"):
    graph = certgsvd.load(model, mean=0, std=1).graph
    started = time.process_time()
    units = block_bounds(graph, {})
    ours = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    convolutions = [unit for unit in units if isinstance(unit.nodes[0].op, Conv)]
    started = time.process_time()
    excess = max(float(unit.bound) / by_svdvals(unit.nodes) - 1 for unit in convolutions)
    peer = time.process_time() - started
    print(f"{len(convolutions)} convolutions on {torch.get_num_threads()} threads")
    print(
        f"proved, all blocks: {ours:.1f} CPU s, peak memory {peak:.2f} GB, at most {excess:.1e} above svdvals"
    )
    print(f"svdvals: {peer:.1f} CPU s, {peer / ours:.1f} times as long")


if __name__ == "__main__":
    main(*sys.argv[1:])
