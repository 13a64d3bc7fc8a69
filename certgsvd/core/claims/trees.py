"""The proof trees of a certificate. Tree I has its tensors under `trees/I/`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from certgsvd.core.certificate.file import Certificate
from certgsvd.core.errors import ProofFailure
from certgsvd.core.options import Progress
from certgsvd.core.trees.check import Tree, check_tree
from certgsvd.core.trees.obligations import Obligation

TREES = "trees/"


def tree_tensors(trees: Iterable[Tree]) -> dict[str, Tensor]:
    return {f"{TREES}{i}/{key}": value for i, tree in enumerate(trees) for key, value in tree.items()}


def stored_trees(certificate: Certificate) -> list[dict[str, Tensor]]:
    trees: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in certificate.group(TREES).items():
        number, _, name = key.partition("/")
        trees[number][name] = value
    return list(trees.values())


def require_proved(obligation: Obligation, trees: Sequence[Tree], progress: Progress) -> None:
    """Raise ProofFailure unless every tree passes its check, and each clause is proved by one of them."""
    proved = torch.zeros(len(obligation.clauses), dtype=torch.bool)
    for number, tree in enumerate(trees):

        def report(doing: str, done: float, number: int = number) -> None:
            progress(doing, (number + done) / len(trees))

        proved[check_tree(obligation, tree, report).cpu()] = True
    if not proved.all():
        raise ProofFailure(f"no tree proves clause {int(proved.byte().argmin())}")
