"""The mutants: ways to weaken a rule, a rounding term or a guard. `mutants/*.toml` lists them."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Mutant:
    """In `file`, under certgsvd/, the text `old` becomes `new`. One of `tests`, under tests/, must fail."""

    file: str
    label: str
    old: str
    new: str
    tests: tuple[str, ...]

    @property
    def name(self):
        return f"{self.file}:{self.label}"

    @property
    def path(self):
        return ROOT / "certgsvd" / self.file

    def source(self):
        """The weakened text of the file."""
        text = self.path.read_text(encoding="utf-8")
        if (count := text.count(self.old)) != 1:
            raise LookupError(f"{self.name}: its text is in the source {count} times; update the mutant")
        return text.replace(self.old, self.new)


def load():
    return [
        Mutant(file, label, **{**fields, "tests": tuple(fields["tests"])})
        for path in sorted(Path(__file__).with_name("mutants").glob("*.toml"))
        for file, entries in tomllib.loads(path.read_text(encoding="utf-8")).items()
        for label, fields in entries.items()
    ]
