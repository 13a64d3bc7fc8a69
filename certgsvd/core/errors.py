"""Every error that certgsvd raises on purpose."""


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


def require(holds: object, reason: str) -> None:
    """A step in the check of a certificate."""
    if not holds:
        raise InvalidCertificate(reason)
