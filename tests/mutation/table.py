"""All mutants: the derived ones, and those that `keyed/*.toml` lists.

A keyed entry is `label = [pattern, replacement]` under the key of its definition (see `patterns`). The
pattern must match once there, unless a third item says which match is meant, counting from 1.

`exempt.toml` lists, under the same keys, the derived mutants that no test catches, with the reason.
"""

import tomllib
from dataclasses import replace
from pathlib import Path

from tests.mutation import derived, patterns
from tests.mutation.source import Mutant, candidates

HERE = Path(__file__).parent


def _read(path):
    return tomllib.loads(path.read_text(encoding="utf-8")).items()


def keyed(key, label, pattern, replacement, which=None):
    found = [
        Mutant(definition, label, old, new)
        for definition in candidates(key)
        for old, new in patterns.rewrites(definition.node, pattern, replacement)
    ]
    if len(chosen := found if which is None else found[which - 1 : which]) != 1:
        raise LookupError(f"{key}:{label}: `{pattern}` matches {len(found)} times")
    return chosen[0]


def load():
    """The mutants in the order of the source, and a message for each entry that no longer applies."""
    mechanical, listed, stale = {(m.definition, m.label): m for m in derived.load()}, [], []
    for key, groups in _read(HERE / "exempt.toml"):
        for label, reason in (
            (label, reason) for labels, reason in groups.items() for label in labels.split()
        ):
            places = [(d, label) for d in candidates(key) if (d, label) in mechanical]
            if len(places) == 1:
                mechanical[places[0]] = replace(mechanical[places[0]], exemption=reason)
            else:
                stale.append(f"{key}:{label}: the exemption fits {len(places)} mutants")
    for path in sorted(HERE.glob("keyed/*.toml")):
        for key, entries in _read(path):
            for label, entry in entries.items():
                try:
                    listed.append(keyed(key, label, *entry))
                except LookupError as error:
                    stale.append(str(error))
    mutants = [*mechanical.values(), *listed]
    return sorted(mutants, key=lambda m: (m.definition.path, m.old.lineno, m.label)), stale
