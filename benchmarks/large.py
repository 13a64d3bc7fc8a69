"""`certgsvd lipschitz --effort fast` on large image models: bracket, wall time and peak memory.

python benchmarks/large.py [NAME ...]

The torchvision models are untrained, with seed 0. Needs Linux, and the extras timm and hf.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision

TRAINED = ("timm:resnet50.a1_in1k", "hf:google/vit-base-patch16-224")
UNTRAINED = ("densenet121", "googlenet", "mobilenet_v2", "vgg11", "convnext_tiny")
# These multiply activations, which has no global bound.
ON_A_BOX = ("mobilenet_v3_large", "efficientnet_b0")


def arguments_for(name, folder):
    if ":" in name:
        return [name, "--mean", "0", "--std", "1"]
    torch.manual_seed(0)
    torch.save(torchvision.models.get_model(name).state_dict(), weights := folder / "weights.pt")
    box = ["--box", "0", "1"] * (name in ON_A_BOX)
    return [f"torchvision.models:{name}", "--weights", weights, "--input-shape", "3,224,224", *box]


def measure(arguments):
    command = [sys.executable, "-m", "certgsvd", "lipschitz", *arguments, "--effort", "fast", "--json"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return json.loads(output), time.perf_counter() - started, usage.ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=TRAINED + UNTRAINED + ON_A_BOX)
    names = parser.parse_args().names
    print("| Model | Upper | Witness | Seconds | GB |\n|---|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            result, seconds, peak = measure(arguments_for(name, Path(folder)))
        print(f"| {name} | {result['upper']} | {result['lower']} | {seconds:.0f} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    main()
