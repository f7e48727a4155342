"""Scores in a DataFrame, and labels that are names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from torchsets.taxonomy._matching import as_label, labels_of, listed
from torchsets.taxonomy._names import as_names


def is_frame(x: object) -> bool:
    """Whether it is a DataFrame, of pandas or polars."""
    return not isinstance(x, Tensor) and hasattr(type(x), "columns") and hasattr(type(x), "to_numpy")


def of_frame(frame: Any, labels: Any, classes: Any) -> tuple[Any, Any, Any]:
    """Its scores, labels and class names. A column `label` has the labels, and `classes` picks columns."""
    columns = {str(column): column for column in frame.columns}
    if "label" in columns:
        labels, frame = (
            frame["label"] if labels is None else labels,
            frame[[x for x in frame.columns if x != "label"]],
        )
    names = as_names(classes)
    if names is not None and len(set(names)) == len(names) and set(names) <= columns.keys():
        frame = frame[[columns[name] for name in names]]
    elif names is None and not all(isinstance(x, int) and x == at for at, x in enumerate(frame.columns)):
        names = as_names(list(frame.columns))
    return frame.to_numpy(), labels, names


def numbered(labels: Any, classes: Sequence[str] | None) -> tuple[Any, bool]:
    """The labels, with numbers for any text, and whether they were class names."""
    if labels is None or isinstance(labels, Tensor) or classes is None:
        return labels, False
    try:
        array = np.asarray(labels)
    except ValueError:  # Rows of different lengths, which the check of the labels names.
        return labels, False
    if array.dtype.kind not in "USO" or not array.ndim or not array.size:
        return labels, False
    distinct, place = np.unique(array.astype(str), return_inverse=True)
    found = labels_of(distinct.tolist(), classes, "labels", f"The classes are {listed(classes)}")
    is_named = as_label(distinct[0]) is None or distinct[0] in classes
    return np.array(list(found.values()), dtype=np.int64)[place].reshape(array.shape), is_named
