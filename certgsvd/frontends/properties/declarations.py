"""What a VNN-LIB file calls the model's inputs and outputs, in either version of the format."""

import math
import re
from dataclasses import dataclass

from certgsvd.core.errors import InputError
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends.properties.smtlib import Term, shown

_NUMBERED = re.compile(r"([XY])_(0|[1-9][0-9]{0,9})")
_INDEXED = re.compile(r"([^\[\]]+)(?:\[((?:[0-9]{1,10},)*[0-9]{1,10})?\])?")
_TYPES = ("real", "float64", "float32", "float16", "bfloat16")
_OTHER_MODEL = "give the property that was written for this model"


@dataclass(frozen=True)
class Numbered:
    """Version 1: X_i and Y_j. Any output will do if their number is None."""

    inputs: int
    outputs: int | None
    notes: tuple[str, ...] = ()

    def is_input(self, word: str) -> bool:
        return word.startswith("X")

    def variable(self, word: str) -> int | None:
        if not (name := _NUMBERED.fullmatch(word)):
            return None
        index = int(name[2])
        if name[1] == "X":
            return index if index < self.inputs else None
        return -1 - index if self.outputs is None or index < self.outputs else None


@dataclass(frozen=True)
class Indexed:
    """Version 2: entries such as X[0,2] of two tensors, whose `shapes` are by name."""

    input: str
    shapes: dict[str, Shape]
    notes: tuple[str, ...]

    def is_input(self, word: str) -> bool:
        return word.partition("[")[0] == self.input

    def variable(self, word: str) -> int | None:
        name, indices = _split(word)
        shape, flat = self.shapes.get(name), 0
        if shape is None or len(indices) != len(shape):
            return None
        for index, length in zip(indices, shape, strict=True):
            if index >= length:
                return None
            flat = flat * length + index
        return flat if name == self.input else -1 - flat


Names = Numbered | Indexed


def declared(commands: list[Term], shape: Shape, outputs: int | None) -> Names:
    """The names that the commands declare, if they fit a model of that input shape and output size."""
    match commands:
        case [["vnnlib-version", str(version)], *rest]:
            if not re.fullmatch(r"<2(\.\d+)*>", version):
                raise InputError(f"it is in VNN-LIB {shown(version)}; only versions 1 and 2 can be read")
            return _indexed(rest, shape, outputs)
    return _numbered(commands, math.prod(shape), outputs)


def _numbered(commands: list[Term], inputs: int, outputs: int | None) -> Numbered:
    names = set()
    for command in commands:
        match command:
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"] if (
                _NUMBERED.fullmatch(name)
            ):
                names.add(name)
            case _:
                raise InputError(
                    f"{shown(command)} is not understood; VNN-LIB 1 declares the reals X_0, X_1, ... and "
                    "Y_0, Y_1, ... and asserts conditions on them, and VNN-LIB 2 starts with "
                    "(vnnlib-version <2.0>)"
                )
    count = sum(name[0] == "X" for name in names)
    if count not in (0, inputs):
        raise InputError(f"it has {count} inputs, but the model takes {inputs}; {_OTHER_MODEL}")
    _check_outputs(len(names) - count or outputs, outputs)
    return Numbered(inputs, outputs)


def _check_outputs(count: int | None, outputs: int | None) -> None:
    if outputs not in (None, count):
        raise InputError(f"it has {count} outputs, but the model gives {outputs}; {_OTHER_MODEL}")


def _indexed(commands: list[Term], shape: Shape, outputs: int | None) -> Indexed:
    match commands:
        case [["declare-network", str(), ["declare-input", *first], ["declare-output", *second]]]:
            (x, x_shape, x_notes), (y, y_shape, y_notes) = _tensor(first, "input"), _tensor(second, "output")
        case _:
            raise InputError(
                "besides its assertions it must declare one network, with one input and one output; "
                "several networks, several inputs or outputs, and hidden nodes are not supported"
            )
    if x == y:
        raise InputError(f"its input and its output are both called {shown(x)}; rename one")
    axes, wanted = ([length for length in lengths if length != 1] for lengths in (x_shape, shape))
    if math.prod(axes) != math.prod(wanted) or (axes != wanted and min(len(axes), len(wanted)) > 1):
        raise InputError(f"its input has shape {x_shape}, but the model takes {tuple(shape)}; {_OTHER_MODEL}")
    _check_outputs(math.prod(y_shape), outputs)
    return Indexed(x, {x: x_shape, y: y_shape}, x_notes + y_notes)


def _tensor(words: list[Term], role: str) -> tuple[str, Shape, tuple[str, ...]]:
    """The declared name and shape, and a note if the declaration also gives a name in the ONNX file."""
    match words:
        case [str(name), str(typed), *named] if _split(typed)[0].lower() in _TYPES and (
            not named or shown(named[0]).startswith('"')
        ):
            note = f"The property's {role} {' '.join(map(shown, named))} is taken to be the loaded model's."
            return name, _split(typed)[1], (note,) if named else ()
    raise InputError(
        f"its {role} {shown(words)} is not understood; give a name, one of the types {', '.join(_TYPES)}, "
        "and a shape such as [1,5]"
    )


def _split(word: str) -> tuple[str, Shape]:
    """The name and the numbers of a word such as X[0,2]. The name is empty if it is no such word."""
    if not (found := _INDEXED.fullmatch(word)):
        return "", ()
    return found[1], tuple(map(int, found[2].split(","))) if found[2] else ()
