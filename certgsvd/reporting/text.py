"""Users' text made safe to show. Imports nothing heavy."""


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a layer's name cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
