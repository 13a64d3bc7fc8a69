"""`python -m tests.cuda.simulate FOLDER` runs the cases on the simulated device, and prints their events."""

import importlib
import json
import sys
import traceback
from pathlib import Path

import torch

# What the verifier imports is the code that checks.
importlib.import_module("certgsvd.core.verifier")
CHECKING = [name for name in sys.modules if name.startswith("certgsvd.")]


def main(folder):
    from tests.cuda import cases
    from tests.cuda.simulation import simulated_cuda

    torch.manual_seed(0)
    cases.fill(folder)
    found = {}
    for name, line in cases.CASES.items():
        with simulated_cuda() as events:
            try:
                cases.run(line, folder, "cuda")
            except AssertionError:
                events["failure"][traceback.format_exc()] += 1
        found[name] = events
    with simulated_cuda() as found["control"]:
        x = torch.ones(3, dtype=torch.float64).to("cuda")
        float((x / 3).cumsum(0).mean())
        try:
            x + torch.ones(3)
        except RuntimeError as error:
            found["control"]["failure"][str(error)] += 1
    print(json.dumps({"checking": CHECKING, "events": found}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
