"""The reading paths of docs/guarantees.md cover the core, and their line counts are true."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
CORE = ROOT / "certgsvd" / "core"
PAGE = (ROOT / "docs" / "guarantees.md").read_text("utf-8")
TOLERANCE = 0.02


def rows_under(header):
    _, *lines = PAGE.partition(f"{header}\n")[2].partition("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def modules_by_part():
    parts = {}
    for name, folder, modules in rows_under("| Part | Folder | Modules, in order |"):
        if name:
            own = parts[name] = []
        own += [CORE / folder.strip("`") / f"{module}.py" for module in re.findall(r"`(\w+)`", modules)]
    return parts


def lines_in(files):
    return sum(len(file.read_text("utf-8").splitlines()) for file in files)


def number(text):
    return int(text.replace(",", ""))


PARTS = modules_by_part()
PATHS = {
    claim: ([file for part in parts.split(", ") for file in PARTS[part]], number(lines))
    for claim, parts, lines in rows_under("| Claim | Parts | Lines |")
}


def test_the_paths_name_every_module_of_the_core_and_no_other():
    # A package's own file holds only its docstring, on one line.
    modules = {file for file in CORE.rglob("*.py") if file.name != "__init__.py" or lines_in([file]) > 1}
    assert {file for files, _ in PATHS.values() for file in files} == modules
    assert sum(map(len, PARTS.values())) == len(modules)


@pytest.mark.parametrize("claim", PATHS)
def test_a_path_is_as_long_as_stated(claim):
    files, stated = PATHS[claim]
    assert stated == pytest.approx(lines_in(files), rel=TOLERANCE)


def test_the_core_is_as_long_as_stated():
    (stated,) = re.findall(r"`certgsvd/core`\*\*, about ([\d,]+) lines", PAGE)
    assert number(stated) == pytest.approx(lines_in(CORE.rglob("*.py")), rel=TOLERANCE)
