"""Changing one of torch's global settings for a while."""

import contextlib


@contextlib.contextmanager
def called(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


def assigned(owner, name, value):
    return called(lambda new: setattr(owner, name, new), value, getattr(owner, name))
