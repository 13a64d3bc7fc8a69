"""Builds a factory's or a hub's module, and refuses one whose weights are left to chance."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from certgsvd.core.errors import InputError
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends import factories
from certgsvd.frontends.checkpoints import load_weights
from certgsvd.frontends.hub import HUBS, Normalization, takes_tokens
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch.copies import preserved
from certgsvd.frontends.pytorch.given import require_no_global_hooks
from certgsvd.frontends.pytorch.isolation import private_randomness, silence, summary
from certgsvd.frontends.pytorch.observation import fingerprint
from certgsvd.frontends.pytorch.running import one_at_a_time
from certgsvd.frontends.pytorch.wrappers import nested
from certgsvd.frontends.sources import NO_WEIGHTS, PARTLY_UNTRAINED


@dataclass(frozen=True)
class Origin:
    """Where a module comes from, and the shape of one of its samples.

    `published` finds the mean and std that a hub gives for it. `again` builds a factory's module anew.
    """

    name: str
    shape: Shape
    has_weights: bool
    published: Callable[[], Normalization | None] = lambda: None
    again: Callable[[], nn.Module] | None = None

    def untrained_assumptions(self, module: nn.Module, ports: Ports, untrained: bool) -> tuple[str, ...]:
        """What to say of random weights, which are refused unless `untrained`."""
        if self.again is None:
            return ()
        first = self._fingerprint(module, ports)
        with private_randomness(seed=1), silence():
            second = self.again()
        if first == self._fingerprint(second, ports):
            return ()
        if untrained:
            return (PARTLY_UNTRAINED if self.has_weights else NO_WEIGHTS,)
        cause = (
            "has constants that change with the random seed, and that the weights file does not set; save "
            "them with it, as buffers"
            if self.has_weights
            else "returns weights that change with the random seed, so it is untrained; give its checkpoint "
            "with --weights"
        )
        raise InputError(f"{self.name} {cause}, or pass --untrained if random ones are meant")

    def _fingerprint(self, module: nn.Module, ports: Ports) -> bytes:
        with private_randomness(seed=0), preserved(module):
            source = one_at_a_time(module, self.name, self.shape, ports)
            return fingerprint(source, torch.rand(1, *self.shape))


@contextlib.contextmanager
def built_module(
    name: str, weights: str | Path | None, shape: Shape | None, trust_pickle: bool
) -> Iterator[tuple[nn.Module, Origin]]:
    """The module in eval mode. Its code can import its neighbours until the context ends."""

    def prepared(module: nn.Module) -> nn.Module:
        require_no_global_hooks()
        if weights is not None:
            load_weights(_holder_of_weights(module), Path(weights), trust_pickle)
        try:
            module.eval()
        except Exception as error:
            raise InputError(f"{name} fails in .eval() ({summary(error)}); give it an eval mode") from error
        return module

    def known(shape: Shape | None) -> Shape:
        if shape is None:
            raise InputError(f"{name} does not say what it takes; give one sample's shape with --input-shape")
        return shape

    hub, _, title = name.partition(":")
    # The model's code may print, and stdout is kept for results.
    with private_randomness(seed=0), contextlib.redirect_stdout(sys.stderr):
        if hub in HUBS and ":" in name:
            module, configured, published = HUBS[hub](title, weights is None)
            if shape is None and takes_tokens(module):
                width = module.get_input_embeddings().embedding_dim  # type: ignore[operator]
                raise InputError(
                    f"{name} is certified from its embeddings on; pass --input-shape TOKENS,{width}"
                )
            shape = known(shape or configured)
            yield prepared(module), Origin(name, shape, weights is not None, published)
            return
        place, factory = factories.split_factory(name)
        with factories.importable(place):
            imported = set(sys.modules)
            module = factories.factory_model(place, factory)
            shape = known(shape)

            def again() -> nn.Module:
                return prepared(
                    factories.rebuilt(place, factory, module, imported, 1 if weights is None else None)
                )

            yield prepared(module), Origin(name, shape, weights is not None, again=again)


def _holder_of_weights(module: nn.Module) -> nn.Module:
    """The innermost module that has all the weights: a checkpoint need not know of the wrappers."""
    count = len(module.state_dict())
    return [inner for _, inner in nested(module) if len(inner.state_dict()) == count][-1]
