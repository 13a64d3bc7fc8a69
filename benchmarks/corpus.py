"""Results on the reference corpus, as Markdown tables, with the wall time to find and verify them.

python benchmarks/corpus.py lipschitz --efforts fast,balanced [--models NAME,...] [--corpus FOLDER]
python benchmarks/corpus.py gsvd --efforts thorough
python benchmarks/corpus.py radius --norm inf --efforts fast --samples 20

With --elsewhere, each certificate must also verify in a new process with another thread count.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import certgsvd
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.frontends.data import read_data


def timed(run, *arguments, **options):
    started = time.perf_counter()
    return run(*arguments, **options), time.perf_counter() - started


def lipschitz(network, reference, effort, options):
    bound, seconds = timed(certgsvd.lipschitz, network, effort=effort)
    cells = {"block rules": text_up(bound.block_bound.value, 4), "upper": bound.exact_upper}
    return bound, seconds, cells | {"lower": text_down(bound.lower, 4)}


def gsvd(network, reference, effort, options):
    svd, seconds = timed(certgsvd.gsvd, network, effort=effort)
    return svd, seconds, {"σ₁": text_up(float(svd.sigma[0]), 4)}


def radius(network, reference, effort, options):
    data = read_data(options.corpus / reference["data"], network.input_shape, limit=options.samples)
    work = {"effort": effort, "splitting": options.splitting}
    radii, seconds = timed(certgsvd.radius, network, data.x, data.y, norm=options.norm, **work)
    peers = {
        "÷ CROWN (20 samples)": (reference.get("crown_mean_radius"), 20),
        "÷ CROWN-Optimized (5 samples)": (reference.get("crown_optimized_mean_radius"), 5),
    }
    cells = {"mean radius": text_down(radii.mean_radius, 4), "attack": f"{radii.attack_radius.mean():.4g}"}
    for heading, (figures, count) in peers.items():
        known = figures and count <= options.samples
        cells[heading] = f"{radii.radius[:count].mean() / figures[options.norm]:.3f}" if known else ""
    return radii, seconds, cells


def verify_elsewhere(result, model):
    threads = {"OMP_NUM_THREADS": "1" if torch.get_num_threads() > 1 else "2"}
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := Path(folder) / "model.cert")
        command = [sys.executable, "-m", "certgsvd", "verify", path, model]
        subprocess.run(command, env=os.environ | threads, stdout=subprocess.DEVNULL, check=True)


def main():
    measures = {"lipschitz": lipschitz, "gsvd": gsvd, "radius": radius}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--corpus", type=Path, default=Path("../shared/corpus"))
    parser.add_argument("--models", help="corpus names, or timm:NAME for lipschitz")
    parser.add_argument("--efforts", default="fast,balanced,thorough")
    parser.add_argument("--norm", default="2")
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--splitting", type=float, default=1.0)
    parser.add_argument("--elsewhere", action="store_true")
    options = parser.parse_args()
    references = json.loads((options.corpus / "reference.json").read_text())
    known = [
        name for name in references if options.measure != "radius" or "crown_mean_radius" in references[name]
    ]
    headed = False
    for name in options.models.split(",") if options.models else known:
        model = options.corpus / f"{name}.onnx" if name in references else name
        network = certgsvd.load(model) if name in references else certgsvd.load(model, mean=0, std=1)
        for effort in options.efforts.split(","):
            result, seconds, cells = measures[options.measure](network, references.get(name), effort, options)
            _, checking = timed(certgsvd.verify, result.certificate(), network)
            if options.elsewhere:
                verify_elsewhere(result, model)
            row = {
                "model": name,
                "effort": effort,
                **cells,
                "find (s)": f"{seconds:.1f}",
                "verify (s)": f"{checking:.1f}",
            }
            if not headed:
                print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
                headed = True
            print("|", " | ".join(map(str, row.values())), "|", flush=True)
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    main()
