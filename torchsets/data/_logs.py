"""A log of what an exported file answered: a table with a column for each of its outputs.

It is read as `Outputs` of the form `LOG`. Their `probs` are the logged ones, the other outputs are values per
row, and their origin names the predictor.
"""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from torch import Tensor

from torchsets.data import _lists
from torchsets.data._kinds import Kind
from torchsets.data._origin import Origin
from torchsets.data._roles import Given
from torchsets.data._tables import Column, as_number, objects
from torchsets.results._prediction import Prediction
from torchsets.taxonomy._matching import listed

LOG, PREDICTOR = "log", "predictor"
ANSWERED = [field.name for field in fields(Prediction) if field.name not in ("probs", "classes")]
"""The outputs that a file may have beside `probs`."""
_BOOLEANS = {"false": 0.0, "true": 1.0}


def is_log(columns: list[Column]) -> bool:
    names = {x.name for x in columns}
    return "accepted" in names and bool(names & {"mask", PREDICTOR})


def split_log(columns: list[Column], given: Given) -> tuple[list[Column], Given, dict[str, Any]]:
    """The columns that remain a table of probabilities, how to read those, and the arguments of `Outputs`."""
    named = {x.name: x for x in columns}
    if lacking := [name for name in ("mask", "probs", "uncertainty", PREDICTOR) if name not in named]:
        raise ValueError(
            f"it looks like a log of an exported file's answers, but lacks {listed(lacking)}; log each of "
            f"the file's outputs under its name, and the entry {PREDICTOR!r} of its metadata"
        )
    predictors = list(dict.fromkeys(named[PREDICTOR].filled_text("the predictor's digest")))
    if len(predictors) > 1:
        raise ValueError(
            f"it has the answers of {len(predictors)} predictors ({listed(predictors)}), and each has its "
            "own promises; keep a log for each"
        )
    per_row = {name: _values(named[name]) for name in ANSWERED if name in named}
    arguments = {"per_row": per_row, "form": LOG, "origin": Origin(weights=predictors[0])}
    kind = Kind("probs", bool(given.kind and given.kind.multilabel))
    rest = [x for x in columns if x.name not in (*ANSWERED, PREDICTOR)]
    return rest, replace(given, scores="probs", kind=kind, trust=(*given.trust, "columns")), arguments


def _values(column: Column) -> Tensor:
    """[n] or [n, N], with 0 and 1 for the booleans. In a CSV file, a list is text."""
    if column.is_nested:
        return _lists.as_matrix(column)
    cells = [x.strip("[]").replace(",", " ").lower().split() for x in column.filled_text("an output")]
    rows = objects([[_BOOLEANS.get(x, as_number(x)) for x in row] for row in cells])
    values = _lists.as_matrix(Column(column.name, rows))
    if (gaps := np.isnan(values.numpy()).any(1)).any():
        raise column.refusal(int(gaps.argmax()), "an output of the file")
    return values.squeeze(1)
