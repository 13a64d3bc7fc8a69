"""Properties: sets of inputs with the outputs that must not occur there, from VNN-LIB or from Python."""

from certgsvd.frontends.properties.property import Property
from certgsvd.frontends.properties.vnnlib import read_property, read_vnnlib

__all__ = ["Property", "read_property", "read_vnnlib"]
