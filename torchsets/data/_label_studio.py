"""Tasks for Label Studio, and the labels in its exports: JSON, JSON-MIN, CSV and TSV."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from xml.sax.saxutils import quoteattr

from torchsets.data._roles import Given
from torchsets.data._tables import Column, objects

ITEM = "item_id"
"""The key of a row's id in a task. An export has Label Studio's own number under "id"."""
_LOCAL = "/data/local-files/?d="
_UPLOADED = re.compile(r".*/upload/(?:[0-9]+/)?[0-9a-f]{8}-")


def task(item: str, photo: Path | None) -> dict[str, Any]:
    """The `photo` is a path from the folder that Label Studio serves."""
    return {"data": {ITEM: item} | ({} if photo is None else {"image": _LOCAL + quote(photo.as_posix())})}


def interface(classes: Sequence[str], has_photos: bool) -> str:
    """The labelling configuration for such tasks."""
    shown = '<Image name="item" value="$image"/>' if has_photos else f'<Text name="item" value="${ITEM}"/>'
    choices = "".join(f"    <Choice value={quoteattr(name)}/>\n" for name in classes)
    return f'<View>\n  {shown}\n  <Choices name="label" toName="item">\n{choices}  </Choices>\n</View>\n'


def plain_columns(columns: list[Column], given: Given) -> list[Column]:
    """An export as columns of ids and labels, with a row for each annotation. Other tables are unchanged."""
    named = {x.name: x for x in columns}
    is_whole = "annotations" in named and named["annotations"].is_nested
    keys = [named[name] for name in (given.id, ITEM, "image") if name in named]
    if not keys or not (is_whole or {"annotation_id", "annotator"} <= named.keys()):
        return columns
    ids = list(map(_file_name, keys[0].text)) if keys[0].name == "image" else keys[0].text
    if is_whole:
        found = [[*_choices(x, given.label)] or [""] for x in named["annotations"].cells]
    elif choices := [named[name] for name in (given.label, "label", "choice") if name in named]:
        found = [[x] for x in choices[0].text]
    else:
        raise ValueError("this export from Label Studio has no column label or choice; give --label-column")
    # A task that one person skipped and another labelled has a label.
    labelled = {key for key, labels in zip(ids, found, strict=True) if any(labels)}
    pairs = [(row, x) for row, labels in enumerate(found) for x in labels if x or ids[row] not in labelled]
    rows, labels = map(list, zip(*pairs, strict=True))
    units = [Column(x.name, x.cells[rows]) for x in columns if x.name == given.unit]
    ids_column = Column(given.id or "id", objects([ids[row] for row in rows]))
    return [ids_column, Column(given.label or "label", objects(labels)), *units]


def _choices(annotations: Any, name: str | None) -> Iterator[str]:
    """Those of a task's annotations that were not skipped. `name` picks one of several questions."""
    try:
        for annotation in annotations or ():
            for result in () if annotation.get("was_cancelled") else annotation["result"]:
                if result["type"] == "choices" and name in (None, result["from_name"]):
                    yield from result["value"]["choices"]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("its annotations are not those of Label Studio; export it again as JSON") from error


def _file_name(url: str) -> str:
    """Label Studio puts a random prefix before the name of a file that was uploaded."""
    return unquote(url.partition(_LOCAL)[2] or _UPLOADED.sub("", url))
