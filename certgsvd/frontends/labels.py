"""Class labels as people store them, turned into class numbers."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.frontends.ports import listed

_WHOLE_LIMIT = 2**53  # float64 tells whole numbers apart up to here


def as_labels(values: Any, count: int, classes: int | None, multilabel: bool | None = False) -> Tensor:
    """One int64 class number on the CPU for each of `count` samples, from whole numbers or one-hot rows.

    `classes` is the number of the model's outputs, where one output means two classes; None if not known.
    With `multilabel`, each sample gets a row of 0 and 1 instead, and a class number stands for that label
    alone. None means that the task is not known yet: then rows of 0 and 1 stay rows, unless they are one-hot.
    """
    try:
        labels = torch.atleast_1d(torch.as_tensor(values, dtype=torch.float64).detach().cpu())
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError("the labels must be class numbers from 0 or one-hot rows") from error
    if len(labels) != count:
        raise InputError(f"there are {count} samples but {len(labels)} labels; give one label a sample")
    outputs, classes = classes, None if classes is None else max(classes, 2)
    axes = [length for length in labels.shape[1:] if length != 1]
    if len(axes) > 1 or 0 in axes:
        raise InputError(f"the labels have shape {tuple(labels.shape)}; give class numbers or one-hot rows")
    labels = labels.reshape(count, *axes)
    if axes:
        return _from_rows(labels, outputs if multilabel else classes, multilabel)
    valid = (labels == labels.floor()) & (labels >= 0) & (labels < (classes or _WHOLE_LIMIT))
    if not valid.all():
        sample = int((~valid).nonzero()[0])
        span = "from 0" if classes is None else f"from 0 to {classes - 1}"
        raise InputError(
            f"sample {sample} has the label {float(labels[sample]):.15g}, but classes are whole numbers "
            f"{span}; number the labels as the model's outputs are, or check --label-column"
        )
    if multilabel and outputs:
        return labels.long()[:, None] if outputs == 1 else torch.nn.functional.one_hot(labels.long(), outputs)
    return labels.long()


def as_positions(values: Any, own: Sequence[int] | Sequence[str], names: Sequence[str] | None = None) -> Any:
    """Labels as places among a model's `own` classes. With `names`, each label is a place among those.

    Otherwise it is one of the classes. It may be a place too, where no number could be read in both ways.
    One-hot rows are left as they are.
    """
    try:
        labels = np.atleast_1d(np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values))
    except ValueError as error:
        raise InputError("the labels must be the model's classes or one-hot rows") from error
    if labels.size != len(labels):
        return values
    places: dict[Any, int] = {name: place for place, name in enumerate(own)}
    if names is not None:
        by_text = {str(name): place for name, place in places.items()}
        places = {number: by_text[name] for number, name in enumerate(names) if name in by_text}
    elif all(places.get(place, place) == place for place in range(len(own))):
        places |= {place: place for place in range(len(own))}
    for sample, label in enumerate(found := labels.ravel().tolist()):
        if not isinstance(label, Hashable) or label not in places:
            shown = names[int(label)] if names and label in range(len(names)) else label
            raise InputError(
                f"sample {sample} has the label {shown!r}, but the model's classes are "
                f"{listed(list(map(str, own)))}; give the labels that it was trained on"
            )
    return [places[label] for label in found]


def _from_rows(rows: Tensor, classes: int | None, multilabel: bool | None) -> Tensor:
    width = rows.shape[1]
    if classes not in (None, width):
        raise InputError(f"the one-hot labels have {width} columns, but the model has {classes} classes")
    binary, single = ((rows == 0) | (rows == 1)).all(1), rows.sum(1) == 1
    if binary.all() and (multilabel or (multilabel is None and not single.all())):
        return rows.long()
    if not (valid := binary if multilabel else binary & single).all():
        raise InputError(
            f"the label of sample {int((~valid).nonzero()[0])} is a row that is not one-hot; "
            "give class numbers, or rows with a single 1 among zeros. With --task multilabel, a row may hold "
            "any number of ones"
        )
    return rows.argmax(1)
