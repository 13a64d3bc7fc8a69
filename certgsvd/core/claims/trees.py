"""The proof trees of a certificate. Tree I has its tensors under `trees/I/`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor

from certgsvd.core.certificate.file import Certificate

TREES = "trees/"


def tree_tensors(trees: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{TREES}{i}/{key}": value for i, tree in enumerate(trees) for key, value in tree.items()}


def stored_trees(certificate: Certificate) -> list[dict[str, Tensor]]:
    trees: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in certificate.group(TREES).items():
        number, _, name = key.partition("/")
        trees[number][name] = value
    return list(trees.values())
