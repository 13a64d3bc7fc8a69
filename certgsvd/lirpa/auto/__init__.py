"""auto_LiRPA as a second engine. It has no rounding control, so its bounds are not proofs."""

from certgsvd.lirpa.auto.compatibility import INSTALL_COMMAND
from certgsvd.lirpa.auto.engine import AutoLirpa

__all__ = ["INSTALL_COMMAND", "AutoLirpa"]
