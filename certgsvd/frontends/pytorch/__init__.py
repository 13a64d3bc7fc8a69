"""PyTorch modules and exported programs, lowered to the graph through torch.export."""

from certgsvd.frontends.pytorch.archive import load_archive
from certgsvd.frontends.pytorch.modules import trace

__all__ = ["load_archive", "trace"]
