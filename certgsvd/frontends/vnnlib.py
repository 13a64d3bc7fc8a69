"""The earlier home of `read_vnnlib`, which programs still import."""

from certgsvd.frontends.properties import read_vnnlib as read_vnnlib
