"""A labeller's rounds and labels in a file, so that another process can go on.

It is an .npz file. `labelling` is JSON with the `format`, a digest of the `pool`, the `classes` and the
settings of the `rounds`. `labels` has a person's answer for each row. Round k has the arrays `k.rows`,
`k.guesses` and so on, as `Round` describes them.
"""

import json
from dataclasses import fields
from typing import Any

import numpy as np

from torchsets._core import files
from torchsets.labelling._labeler import Labeler
from torchsets.labelling._promises import Round

FORMAT = 1
_ARRAYS = ("rows", "guesses", "places", "chances", "asked")


def save(labeler: Labeler, path: files.Name, pool: str) -> None:
    """`pool` is a digest by which to know the rows again."""
    settings = [field.name for field in fields(Round) if field.name not in _ARRAYS]
    rounds = [{name: getattr(x, name) for name in settings} for x in labeler._rounds]
    about = {"format": FORMAT, "pool": pool, "classes": labeler._names, "rounds": rounds}
    arrays: Any = {
        f"{at}.{name}": getattr(x, name) for at, x in enumerate(labeler._rounds) for name in _ARRAYS
    }
    files.write_whole(
        path, lambda file: np.savez(file, labelling=json.dumps(about), labels=labeler._labels, **arrays)
    )


def restore(labeler: Labeler, path: files.Name, pool: str) -> bool:
    """Give `labeler` what `save` wrote, unless that is for other rows or classes. Classes may be added."""
    arrays = files.read_npz(path)
    if "labelling" not in arrays:
        raise ValueError(f"{path} is not the state of torchsets label; move it away, or give another -o")
    if (about := json.loads(str(arrays["labelling"])))["format"] > FORMAT:
        raise ValueError(
            f"{path} has the newer format {about['format']}, and this version reads up to {FORMAT}; upgrade "
            "torchsets"
        )
    if about["pool"] != pool or about["classes"] != labeler._names[: len(about["classes"])]:
        return False
    labeler._labels = arrays["labels"]
    labeler._rounds = [
        Round(**x, **{name: arrays[f"{at}.{name}"] for name in _ARRAYS})
        for at, x in enumerate(about["rounds"])
    ]
    return True
