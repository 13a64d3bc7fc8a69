"""auto_LiRPA as a second engine. It has no rounding control, so its bounds are not proofs."""

from certgsvd.search.auto_lirpa.compatibility import INSTALL_COMMAND
from certgsvd.search.auto_lirpa.engine import AutoLirpa

__all__ = ["INSTALL_COMMAND", "AutoLirpa"]
