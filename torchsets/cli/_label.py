"""`torchsets label`: each run takes the answers so far, and writes the labels and the next rows to label."""

import csv
import hashlib
import io
import json
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchsets._core import files
from torchsets._core.grouping import Array
from torchsets._core.markup import for_spreadsheet
from torchsets._parts.part import digest
from torchsets.cli import _inputs
from torchsets.cli._collect import collect
from torchsets.data import _label_studio
from torchsets.data._folders import find_photos
from torchsets.data._labels import LabelTable, read_labels
from torchsets.data._outputs import Outputs, outputs_from
from torchsets.data._roles import Given
from torchsets.data._tables import as_number, as_text, is_table, objects
from torchsets.labelling import _state
from torchsets.labelling._answers import UNKNOWN
from torchsets.labelling._labeler import Labeler, Labelling
from torchsets.labelling._promises import BLANK, NO_CLASS

_FOR_IMAGES = ("model", "checkpoint", "size", "mean", "std", "whole_jpegs", "skip_bad")
_HEADER = ("row", "id", "label", "labelled_by", "shortlist")
_ANY_LABELS = ("labels",)
"""Lets the reader take a result of this command. `_answers` leaves the model's own labels out."""


def label(options: Namespace) -> None:
    output = Path(options.output)
    if output.suffix.lower() != ".csv":
        raise ValueError(f"{output} must end in .csv, since the labels are written as such a table")
    if options.on_average:
        _inputs.refuse_options(options, ["delta"], "is for the certificate, not for --on-average")
    ends = ".todo.csv", ".todo.json", ".todo.xml", ".state.npz", ".pool.npz"
    todo, tasks, interface, state, kept = map(output.with_suffix, ends)
    for path in (output, todo, tasks, interface, state, kept):
        if files.writable(path).exists() and path.samefile(options.pool):
            raise ValueError(f"{path} is also the pool, and would be lost; give another -o")
    is_resumed, stamps = state.exists(), _stamps(output, todo, state)
    delta = None if options.on_average else 0.05 if options.delta is None else options.delta
    settings = {"risk": options.risk, "budget": options.budget, "delta": delta, "seed": options.seed}
    Labeler(Outputs(logits=[[0.0, 0.0]]), **settings)  # A mistake in these should cost no wait.
    own = {
        path: _read_own(path, is_resumed) for path in (output, todo) if path.exists() and path.stat().st_size
    }
    if output in own and "labelled_by" not in own[output].others:
        raise _not_ours(output)

    try:
        pool, known, key = _pool(options, kept, is_resumed)
    except ValueError as error:
        hint = ". For classes of your own, add --probe" * ("classes" in str(error) and not options.probe)
        raise ValueError(f"{error}{hint}") from error
    labeler = Labeler(pool, **settings)
    if is_resumed and not _state.restore(labeler, state, key):
        raise _other_pool(options)
    given = Given(label=options.label_column, id=options.id_column, prediction="shortlist")
    ids = np.arange(len(pool)).astype(str) if pool.ids is None else pool.ids
    for path, table in own.items():
        keys = np.arange(len(pool)).astype(str) if is_resumed else ids
        _take(labeler, _answers(table, keys), path, None if path == output else output)
    for path in options.labels:
        _take(labeler, _answers(read_labels(path, replace(given, trust=_ANY_LABELS)), ids), path, output)
    _take(labeler, known, options.pool, output)
    rows, result = labeler.ask().tolist(), labeler.result()

    if _stamps(output, todo, state) != stamps:
        raise ValueError(
            f"{output} or {todo} was saved during this run, so nothing was written; run it again"
        )
    _state.save(labeler, state, key)  # First, so that it has every label before a table is replaced.
    _write_table(output, _HEADER, _lines(labeler, result, ids.tolist()))
    print(result)
    if not rows:
        for path in (todo, tasks, interface):
            path.unlink(missing_ok=True)
        has = "has the labels" if result.by_model.any() else "has no label from the model"
        print(f"Done: {output} {has}. {max(0, labeler._left())} of the budget are left.")
        return
    paths = [] if pool.paths is None else pool.paths[rows].tolist()
    lines = [[row, ids[row], "", *paths[at : at + 1]] for at, row in enumerate(rows)]
    _write_table(todo, [*_HEADER[:3], "path"][: len(lines[0])], lines)
    photos = [Path(files.relative_path(x, Path.cwd())) if Path(x).is_file() else None for x in paths]
    found = map(_label_studio.task, ids[rows].tolist(), photos or [None] * len(rows))
    _write(tasks, json.dumps(list(found), indent=1))
    _write(interface, _label_studio.interface([*labeler._names, UNKNOWN], any(photos)))
    print(f"Round {len(labeler._rounds)}: label the {len(rows)} rows in {todo}, and run this again.")
    print(f"For Label Studio, import {tasks}, and give its export as --labels.")


def _stamps(*paths: Path) -> list[Any]:
    return [path.exists() and (path.stat().st_mtime_ns, path.stat().st_size) for path in paths]


def _not_ours(path: Path) -> ValueError:
    return ValueError(
        f"{path} lacks the columns that torchsets label writes, and it would be lost; put them back or, if "
        f"these are labels that you already have, say --labels {path} and give another -o"
    )


def _other_pool(options: Namespace) -> ValueError:
    return ValueError(
        f"{options.output} was begun with other rows, classes or another model, and its audit says nothing "
        f"of these; go back to those, or start anew with another -o and --labels {options.output}"
    )


# The pool


def _pool(options: Namespace, kept: Path, is_resumed: bool) -> tuple[Outputs, Any, str]:
    """The pool, any labels [n] that came with it, and a digest of its rows."""
    taxonomy = _inputs.read_taxonomy(options)
    if options.probe and taxonomy is None:
        raise ValueError("--probe needs your classes; list them in a file, one a line, for --classes")
    if _inputs.are_images(options, options.pool):
        found, key = _photos(options, kept, is_resumed)
    else:
        _inputs.refuse_options(options, _FOR_IMAGES, "is for a folder of images")
        given = Given(
            label=None if options.labels else options.label_column,
            id=options.id_column if is_table(options.pool) else None,
            scores=options.scores,
            prediction=options.prediction_column,
            ignore=options.ignore_column,
            classes=None if options.probe or taxonomy is None else taxonomy.names,
            some_labelled=True,
            trust=tuple(options.trust),
        )
        found = outputs_from(options.pool, given)
        if found.labels is not None:
            raise ValueError(
                f"{options.pool} has a label for every row, so none is left to label; if those are not a "
                "person's, leave them out with --ignore-column NAME"
            )
        key = hashlib.sha256(found._values.float().contiguous().numpy().data).hexdigest()
    known: Any = found._some_labels
    if options.probe or found.kind == "features":
        arrays: Any = {"features": found._values if found.features is None else found.features}
        if known is not None and found.classes is not None:
            known = [found.classes[x] if 0 <= x < len(found.classes) else x for x in known.tolist()]
    else:
        arrays = {found.kind: found._values, "features": found.features}
        if taxonomy is not None and found.classes is not None:
            taxonomy = _inputs.in_label_order(taxonomy, found.classes)
    classes = taxonomy.names if taxonomy else found.classes
    ids = found.paths if found.ids is None else found.ids
    more: Any = {"classes": classes, "ids": ids, "paths": found.paths, "multilabel": found.multilabel}
    return Outputs(**arrays, **more), known, digest([key, None if ids is None else ids.tolist()])


def _photos(options: Namespace, kept: Path, is_resumed: bool) -> tuple[Outputs, str]:
    """The model runs only in the first round. A photo's id is its path within the folder."""
    photos = find_photos([options.pool], Given(labelled=False))
    if is_resumed and kept.exists():
        found = Outputs.load(kept)
    else:
        fixed: Any = dict.fromkeys(["map", "labels", "views", "unit_column", "label_column", "id_column"])
        fixed |= {"command": "collect", "images": [options.pool], "output": str(kept), "unlabelled": True}
        collect(Namespace(**vars(options) | fixed | ({"classes": None} if options.probe else {})))
        found, id_of = Outputs.load(kept), {str(x.path): x.id for x in photos}
        found.ids = np.array([id_of[x] for x in np.asarray(found.paths).tolist()])
        found.save(kept)
    path_of = {x.id: str(x.path) for x in photos}
    found.paths = np.array([path_of.get(x, "") for x in np.asarray(found.ids).tolist()])
    sizes = [(x.id, x.path.is_file() and x.path.stat().st_size) for x in photos]
    return found, digest([sizes, options.model, options.size, options.probe])


# The answers


def _read_own(path: Path, by_row: bool) -> LabelTable:
    """While the pool is known, rows go by their numbers, since a spreadsheet may respell an id."""
    given = Given(label="label", id="row" if by_row else "id", prediction="shortlist", trust=_ANY_LABELS)
    table = read_labels(path, given)
    if not {"row" if by_row else "id", "label"} <= {name.casefold() for name in table.names}:
        raise _not_ours(path)
    assert table.ids is not None
    return replace(table, ids=objects([as_text(as_number(x)) or x for x in table.ids])) if by_row else table


def _answers(table: LabelTable, ids: Array) -> Any:
    """A person's label for each of the `ids`, with blanks. The model's own, in a result, are no answers."""
    labels = table.labels
    if {"labelled_by", "shortlist"} <= table.others.keys():
        # The shortlist of such a row repeats its label, so a label that differs was corrected by a person.
        is_models = (table.others["labelled_by"] == "model") & (labels == table.others["shortlist"])
        labels = np.where(is_models, "", labels)
    if table.ids is None:
        if len(labels) != len(ids):
            raise ValueError(
                f"{table.source} has {len(labels)} labels for {len(ids)} rows, and does not say for which; "
                "give it a column id, or name that column with --id-column"
            )
        return labels
    if not (filled := labels != "").any():
        return None
    table = replace(table, labels=labels[filled], ids=table.ids[filled], units=None, others={})
    named = set(np.asarray(table.ids).tolist())
    rows = [row for row, key in enumerate(ids.tolist()) if key in named]
    rows = (
        rows if len(set(ids[rows])) == len(named) else list(range(len(ids)))
    )  # Some may lack their folders.
    answers = np.full(len(ids), "", object)
    answers[rows] = table.joined_to(ids[rows].tolist(), "the pool", False, table.id_name == "row").labels
    return answers


def _take(labeler: Labeler, answers: Any, source: files.Name, corrections: Path | None) -> None:
    """Tell the `answers` [n]. None may replace an earlier one, if `corrections` belong in another file."""
    if answers is None:
        return
    try:
        new, old = labeler._numbers(answers, np.arange(len(labeler.pool))), labeler._labels
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    if len(changed := np.flatnonzero((new != BLANK) & (old != BLANK) & (new != old))):
        names, row = _names(labeler), changed[0]
        what = f"{labeler._called(row)} from {names[old[row]]!r} to {names[new[row]]!r}"
        if corrections is not None:
            raise ValueError(
                f"{source} would change the label of {what}, and it is unclear which is right; make the "
                f"files agree. A label that {corrections} has is corrected there"
            )
        _inputs.say(f"{source} corrects {len(changed)} labels, such as that of {what}.")
    labeler._note(np.where(new == BLANK, old, new))


# The files


def _names(labeler: Labeler) -> dict[int, str]:
    return dict(enumerate(labeler._names)) | {BLANK: "", NO_CLASS: UNKNOWN}


def _lines(labeler: Labeler, result: Labelling, ids: list[str]) -> Iterable[list[Any]]:
    names = _names(labeler)
    columns = labeler._labels.tolist(), result.labels.tolist(), result.shortlist.tolist()
    for row, (told, found, best) in enumerate(zip(*columns, strict=True)):
        if told != BLANK:
            yield [row, ids[row], names[told], "person", ""]
        elif found != BLANK:
            yield [row, ids[row], names[found], "model", names[found]]
        else:
            yield [row, ids[row], "", "", "|".join(names[x] for x in best if x != BLANK)]


def _write_table(path: Path, header: Sequence[str], lines: Iterable[list[Any]]) -> None:
    """Without a byte-order mark, Excel misreads all that is not ASCII."""
    csv.writer(text := io.StringIO()).writerows(
        [for_spreadsheet(str(x)) for x in line] for line in [header, *lines]
    )
    _write(path, "\ufeff" * (not text.getvalue().isascii()) + text.getvalue())


def _write(path: Path, text: str) -> None:
    files.write_whole(path, lambda file: file.write(text.encode("utf-8", "backslashreplace")))
