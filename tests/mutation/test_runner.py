import os
import subprocess
import sys

from tests.conftest import require
from tests.mutation.table import ROOT

# The runner forks and unloads modules, so it gets a process of its own.
SAMPLE = """
import random, sys
from dataclasses import replace
from tests.mutation import __main__, table

quick = [m for m in table.load() if all(test.startswith("rigor/") for test in m.tests)]
sample = random.Random(0).sample(quick, 4)
up = next(m for m in quick if m.name == "core/rigor/rounding.py:up")
sample += [replace(up, label="harmless", new=up.old), replace(up, label="crash", new="unknown; " + up.old)]
table.load = lambda: sample
sys.exit(__main__.main())
"""


def test_a_sample_is_caught_and_neither_a_harmless_change_nor_a_crash_counts():
    require(hasattr(os, "fork"), "the mutation runner needs fork")
    run = subprocess.run(
        [sys.executable, "-c", SAMPLE, "--jobs", "1"], cwd=ROOT, capture_output=True, text=True
    )
    assert run.stdout.endswith("6 mutants: 4 caught, 1 survived, 1 broken\n"), run.stdout + run.stderr
    assert run.returncode == 1
