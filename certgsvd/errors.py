"""Every error that certgsvd raises on purpose, and which others are no fault of its own."""

import re

# torch reports a failed allocation as a RuntimeError.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory")


class CertgsvdError(Exception):
    """The base of all the errors below."""


class InputError(CertgsvdError):
    """A file or an option cannot be used. The message names the cause and the way out."""


class UnsupportedModel(InputError):
    """Nothing can be proved about one layer of the model."""

    def __init__(self, layer: str, problem: str) -> None:
        super().__init__(layer, problem)
        self.layer = layer

    def __str__(self) -> str:
        return "layer '{}': {}".format(*self.args)


class ProofFailure(CertgsvdError):
    """A checking step could not prove its claim. The claim may still be true."""


class InvalidCertificate(CertgsvdError):
    """A certificate is damaged, is about another model, or claims more than can be proved."""


def users_cause(error: BaseException) -> str | None:
    """What to tell a user who can mend the error. None for a fault in certgsvd."""
    if isinstance(error, InputError | OSError):
        return str(error) or repr(error)
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))):
        return "out of memory; use a lower --effort or a smaller --input-shape"
    if isinstance(error, SystemExit):
        return "the model's code called exit(); guard it with if __name__ == '__main__'"
    return None
