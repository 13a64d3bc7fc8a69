"""Tells the errors that a user can mend from faults in certgsvd."""

import re

from certgsvd.core.errors import InputError

# torch and onnxruntime report a failed allocation among their other errors.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|Failed to allocate|bad_alloc")


def raise_if_no_memory(error: BaseException) -> None:
    """For a handler that would blame the model or a file."""
    if _lacks_memory(error):
        raise MemoryError(str(error)) from error


def _lacks_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def users_cause(error: BaseException) -> str | None:
    """What to tell a user who can mend the error. None for a fault in certgsvd."""
    if isinstance(error, InputError | OSError):
        return str(error) or repr(error)
    if isinstance(error, MemoryError | RuntimeError) and _lacks_memory(error):
        return "out of memory; use a lower --effort or a smaller --input-shape"
    if isinstance(error, SystemExit):
        return "the model's code called exit(); guard it with if __name__ == '__main__'"
    return None
