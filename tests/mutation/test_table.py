import subprocess
import sys

from tests.mutation.runner import NO_PLUGINS
from tests.mutation.table import ROOT, load


def test_every_mutant_applies_to_the_source():
    mutants = load()
    assert mutants
    for mutant in mutants:
        assert mutant.source() != mutant.path.read_text(encoding="utf-8"), mutant.name
        assert mutant.tests, mutant.name


def test_the_mutants_name_tests_that_exist():
    named = sorted({f"tests/{test}" for mutant in load() for test in mutant.tests})
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *NO_PLUGINS, *named]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
