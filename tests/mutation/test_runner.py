import os
import subprocess
import sys

from tests.conftest import require
from tests.mutation.source import ROOT

# The runner forks and unloads modules, so it gets a process of its own.
SAMPLE = """
import pathlib, sys
from dataclasses import replace
from tests.mutation import __main__, history, table

history.PATH = pathlib.Path(sys.argv.pop(1))
def mutant(label, replacement):
    return table.keyed("rounding:divided", label, "x / _1", replacement)
mutants = [
    mutant("wrong", "2 * _0"),
    table.keyed("rounding:UNIT", "wrong-on-import", "2.0**-53", "0.0"),
    mutant("harmless", "1 * _0"),
    mutant("crash", "unknown"),
    replace(mutant("excused", "2 * _0"), exemption="a reason"),
]
table.load = lambda: (mutants, [])
sys.exit(__main__.main())
"""


def test_only_a_failure_that_the_mutant_causes_counts_as_a_catch(tmp_path):
    require(hasattr(os, "fork"), "the mutation runner needs fork")
    arguments = [tmp_path / "history", "--jobs", "1", "--tests", "tests/mutation/decoys.py"]
    run = subprocess.run([sys.executable, "-c", SAMPLE, *arguments], cwd=ROOT, capture_output=True, text=True)
    words = [line.split() for line in run.stdout.splitlines()]
    assert {line[1].rpartition(":")[2]: line[0] for line in words if line and line[0].isalpha()} == {
        "wrong": "caught",
        "wrong-on-import": "caught",
        "harmless": "survived",
        "crash": "broken",
    }, run.stdout + run.stderr
    assert "1 exempt" in run.stdout and run.returncode == 1
