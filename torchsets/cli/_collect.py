"""`torchsets collect`, which keeps its work as it goes, so that an interrupted run can go on."""

import json
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from torchsets import rewards
from torchsets._core import files
from torchsets._parts.part import digest
from torchsets.classifier._classifier import SetClassifier
from torchsets.cli import _inputs
from torchsets.data._batch import Piece
from torchsets.data._loaders import from_first, together
from torchsets.data._outputs import Outputs
from torchsets.data._shards import place_of
from torchsets.data._source import Source

_SECONDS, _FRACTION = 10, 0.05
"""Besides its last batch, a killed run loses no more than this time, and this fraction of its work."""


@together()
def collect(options: Namespace) -> None:
    sources = options.classes, options.checkpoint, options.map, options.labels, *options.images
    from_first(lambda: _inputs.check_target(options.output, "outputs", *sources))
    if not options.output.lower().endswith(".npz"):
        raise ValueError(f"{options.output} must end in .npz, by which fit, predict and evaluate know it")
    model: Any = _inputs.model_for(options)
    if options.probe:
        _inputs.refuse_options(options, ["map", "classes"], "is not for collect --probe")
    elif (taxonomy := _inputs.read_taxonomy(options)) is not None:
        _inputs.name_by(taxonomy, model)
    labels = None if options.unlabelled else "folders" if options.probe else "model"
    loader = _inputs.images_for(options, options.images, model, labels)
    more: Any = {"views": _inputs.views_for(options), "progress": sys.stderr.isatty()}
    more["outputs"] = "features" if options.probe else "logits"
    source = SetClassifier(model, rewards.TopK(1), features=model.last_layer, **more)._source
    progress = _Progress(Path(options.output), source, loader)
    progress.run()
    if not progress.is_first:
        return
    outputs = source.joined(progress.pieces(), loader)
    outputs.save(options.output)
    shutil.rmtree(progress.folder)
    _inputs.say(f"Wrote {options.output}: {outputs}")


class _Progress:
    """The rows that are done, as parts in a hidden folder beside the output.

    A row's key stands for the model, the views, and its file's place, size and time. So a run takes over
    just the rows that it would compute alike, also after a bad photo was mended or others were added.
    Of several processes, the first keeps the rows of all.
    """

    def __init__(self, output: Path, source: Source, loader: DataLoader[Any]) -> None:
        self.folder = output.with_name(f".{output.name}.torchsets-parts")
        self.is_first = not (source.has_peers() and torch.distributed.get_rank())
        self._source, self._loader = source, loader
        images: Any = loader.dataset
        self._paths = list(map(str, images.paths))
        self._targets, self._classes, self._units = images.targets, images.classes, images.units
        origin = source.origin()
        job = json.dumps([origin and origin.to_json(), source.view_names, source.kind.name], default=str)
        self._keys = {path: _key(job, Path(path)) for path in self._paths}

    def run(self) -> None:
        """Run the model on the images that are not done. What it gave is kept, however this ends."""
        images: Any = self._loader.dataset
        every, images.paths = images.paths, from_first(self._start)
        images.targets = images.units = None
        if done := len(every) - len(images):
            _inputs.say(f"Going on from an earlier run, which did {done} images.")
        waiting: list[Piece] = []
        start = last = time.monotonic()
        try:
            for piece in self._source.read(self._loader, may_be_empty=bool(done)):
                waiting.append(piece)
                if time.monotonic() - last > min(_SECONDS, _FRACTION * (last - start)):
                    self._keep(waiting)
                    waiting, last = [], time.monotonic()
        finally:
            images.paths = every
            self._keep(waiting)
            if self.is_first and not any(self.folder.iterdir()):
                self.folder.rmdir()

    def pieces(self) -> Iterator[Piece]:
        """All rows in the order of their paths. Images that were skipped have none."""
        parts = list(self._parts())
        columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
        row_of = {key: row for row, key in enumerate(columns.pop("keys").tolist())}
        found = [at for at, path in enumerate(self._paths) if self._keys[path] in row_of]
        if len(found) < len(self._paths) and not getattr(self._loader, "skip_bad", False):
            raise ValueError(
                f"some rows have vanished from {self.folder}, as when two runs share an output; run again"
            )
        paths = [self._paths[at] for at in found]
        rows: Any = {name: x[[row_of[self._keys[path]] for path in paths]] for name, x in columns.items()}
        thumbnails = torch.from_numpy(rows.pop("thumbnails")) if "thumbnails" in rows else None
        labels = None if self._targets is None else [self._targets[at] for at in found]
        names: Any = {
            "classes": self._classes or self._source.names.get("the model's id2label"),
            "views": self._source.view_names,
        }
        units = [] if self._units is None else [self._units[at] for at in found]
        yield Piece(Outputs(**rows, **names, labels=labels, paths=paths), units, thumbnails)

    def _start(self) -> list[Path]:
        """Make the folder, and list the images that have no row in it."""
        self.folder.mkdir(exist_ok=True)
        done = {key for part in self._parts() for key in part["keys"].tolist()}
        return [Path(x) for x in self._paths if self._keys[x] not in done]

    def _parts(self) -> Iterator[dict[str, Any]]:
        """The saved parts that have a row which this run needs."""
        keys = set(self._keys.values())
        parts = map(files.read_npz, sorted(self.folder.glob("*.part")))
        return (part for part in parts if not keys.isdisjoint(part["keys"].tolist()))

    def _keep(self, pieces: list[Piece]) -> None:
        if not (pieces and self.is_first):
            return
        tables = [
            x.outputs._columns() | ({} if x.thumbnails is None else {"thumbnails": x.thumbnails})
            for x in pieces
        ]
        arrays: Any = {name: torch.cat([x[name].cpu() for x in tables]).numpy() for name in tables[0]}
        keys = [self._keys[path] for x in pieces for path in np.asarray(x.outputs.paths).tolist()]
        files.write_whole(
            self.folder / f"{digest(keys)}.part", lambda file: np.savez(file, keys=keys, **arrays)
        )


def _key(job: str, path: Path) -> str:
    file, *row = place_of(path) or (path,)
    try:
        about = file.stat()
    except OSError:  # The loader says what is wrong with it, or skips it.
        return ""
    return digest([job, str(file.resolve()), about.st_size, about.st_mtime_ns, *row])
