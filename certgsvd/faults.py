"""Tells the errors that a user can mend from faults in certgsvd."""

import re

from certgsvd.core.errors import InputError

# torch reports a failed allocation as a RuntimeError.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory")


def users_cause(error: BaseException) -> str | None:
    """What to tell a user who can mend the error. None for a fault in certgsvd."""
    if isinstance(error, InputError | OSError):
        return str(error) or repr(error)
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))):
        return "out of memory; use a lower --effort or a smaller --input-shape"
    if isinstance(error, SystemExit):
        return "the model's code called exit(); guard it with if __name__ == '__main__'"
    return None
