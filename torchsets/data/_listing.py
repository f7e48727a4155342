"""Find the photos in folders and parquet files, with the class and the unit of each."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchsets._core.files import Name
from torchsets.data._images import files_in, is_image
from torchsets.data._labels import read_labels
from torchsets.data._roles import CLASS, TRUTH, Given
from torchsets.data._shards import Shard, holds_photos, is_parquet, place_of
from torchsets.data._tables import read_table
from torchsets.taxonomy._matching import as_label, listed

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SPLITS = ("train", "val", "valid", "validation", "test", "heldout")
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")


@dataclass(frozen=True)
class Entry:
    """One photo.

    Attributes:
        id: what a table of labels would call it.
        label: the name of its class, or "".
    """

    path: Path
    id: str
    label: str = ""
    unit: str = ""


def find_photos(sources: Sequence[Name], given: Given) -> list[Entry]:
    """All have labels or none has, and so for units.

    Labels come from the table `given.labels`; else from a parquet file's own column, a folder's metadata
    file, or the names of the folders.
    """
    photos = []
    for source in map(Path, sources):
        found = _in_folder(source, given) if source.is_dir() else _in_file(source, given)
        is_one_of_many = len(sources) > 1 and source.is_dir()
        photos += [replace(x, id=f"{source.as_posix()}/{x.id}") for x in found] if is_one_of_many else found
    if not photos:
        raise ValueError(f"there are no images in {listed(sources)}; they end in .jpg, .png or the like")
    if given.labels is not None and (given.labelled or given.unit):
        photos = _joined(photos, Path(given.labels), given, given.labelled)
    if given.unit is not None:
        remedy = "give a table of labels (--labels FILE) that has it for every photo"
        _refuse([x for x in photos if not x.unit], f"have no value in a column {given.unit!r}; {remedy}")
    if not given.labelled:
        return [replace(photo, label="") for photo in photos]
    if any(photo.label for photo in photos):
        _refuse(
            [x for x in photos if not x.label],
            "have no label, as they lie beside the class folders or a table gives none; label each, or move "
            "it out of the way",
        )
    return photos


def _in_file(file: Path, given: Given) -> list[Entry]:
    if file.stat() and is_image(file):
        return [Entry(file, file.as_posix())]
    if not is_parquet(file):
        raise ValueError(f"{file} is neither a folder nor an image such as a .jpg or .png")
    shard, is_own = Shard(file), given.labels is None
    ids = shard.column(given.id) if given.id and (is_own or given.id in shard.types) else shard.names()
    labels = shard.labels(given.label) if is_own and given.labelled else [""] * len(ids)
    units = (
        shard.column(given.unit) if given.unit and (is_own or given.unit in shard.types) else [""] * len(ids)
    )
    return list(map(Entry, shard.paths(ids), ids, labels, units))


def _in_folder(folder: Path, given: Given) -> list[Entry]:
    files = files_in(folder, lambda path: is_image(path) or is_parquet(path) or path.name in _METADATA)
    images, shards = list(filter(is_image, files)), []
    with suppress(*[ValueError] if images else []):  # Beside images, a damaged table is just another file.
        shards = list(filter(holds_photos, files))
    if images and shards:
        raise ValueError(
            f"{folder} has both image files, such as {images[0]}, and photos inside {shards[0]}; name the "
            "folders or files that you mean"
        )
    if given.labelled:
        names = [shard.relative_to(folder).as_posix().lower() for shard in shards]
        _refuse_splits({split for name in names for split in _SPLIT_IN_NAME.findall(name)[-1:]}, folder)
        _refuse_splits({_top_folder(image, folder) for image in images} - {""}, folder)
    if shards:
        return [photo for shard in shards for photo in _in_file(shard, given)]
    photos = [Entry(x, x.relative_to(folder).as_posix(), _top_folder(x, folder)) for x in images]
    if not photos or given.labels is not None or not (given.labelled or given.unit):
        return photos
    tables = [file for file in files if file.name in _METADATA]
    if (column := given.label or given.id) and not tables:
        raise ValueError(f"{folder} has no metadata.csv for the column {column!r}; give --labels FILE")
    return _with_metadata(photos, tables, given)


def _with_metadata(photos: list[Entry], tables: list[Path], given: Given) -> list[Entry]:
    """Each table is for the photos in and below its folder, but for those that have a nearer one."""
    with_labels = [x for x in tables if given.labelled and (given.label or _has_labels(x, given))]
    table_in: dict[Path, Path] = {}
    for table in with_labels or (tables if given.unit else []):
        if (other := table_in.setdefault(table.parent, table)) != table:
            raise ValueError(f"both {other} and {table} describe the photos; choose one with --labels FILE")
    if not table_in:
        return photos
    under = defaultdict(list)
    for photo in photos:
        if folder := next((x for x in photo.path.parents if x in table_in), None):
            under[folder].append(replace(photo, id=photo.path.relative_to(folder).as_posix()))
    joined = {
        photo.path: photo
        for folder, table in table_in.items()
        for photo in _joined(under[folder], table, given, bool(with_labels))
    }
    found = [joined.get(photo.path, replace(photo, label="")) for photo in photos]
    # A table that merely numbers the class folders does so in an order of its own, and their names say more.
    pairs = {(photo.label, other.label) for photo, other in zip(photos, found, strict=True)}
    folders, labels = ({pair[at] for pair in pairs} for at in (0, 1))
    is_renaming = 1 < len(pairs) == len(folders) == len(labels) and all(folders)
    if is_renaming and given.label is None and all(as_label(label) is not None for label in labels):
        return [replace(other, label=photo.label) for photo, other in zip(photos, found, strict=True)]
    return found


def _has_labels(table: Path, given: Given) -> bool:
    """Metadata may also be captions or the like."""
    try:
        return any(
            TRUTH.fullmatch(x.name) or CLASS.fullmatch(x.name) for x in read_table(table, given.has_role)
        )
    except ValueError as error:
        raise ValueError(f"{table} may hold the photos' labels, but {error}") from error


def _joined(photos: list[Entry], path: Path, given: Given, for_labels: bool) -> list[Entry]:
    """With the units that the table has, and with its labels if it is read `for_labels`."""
    table = read_labels(path, given if for_labels else replace(given, label=given.unit))
    # The column of ids may be one of the parquet file, with another name in the table.
    is_packed = any(place_of(photo.path) for photo in photos[:1])
    named = [given.label if for_labels else None, None if is_packed else given.id]
    names = {name.casefold() for name in table.names}
    if lacking := [x for x in named if x and x.casefold() not in names and not x.isdecimal()]:
        raise ValueError(f"{path} has no column {lacking[0]!r}, only {listed(table.names)}")
    if table.ids is None:
        raise ValueError(
            f"{path} does not say which photo each label is for; give it a column file_name, or name the "
            "column that has the photos' names with id_column= (--id-column)"
        )
    uses = Counter(name for name, _ in {(photo.id, photo.path) for photo in photos})
    _refuse([x for x in photos if uses[x.id] > 1], "have no name of their own; give them one by --id-column")
    table = table.joined_to([photo.id for photo in photos], "the set of photos", all_used=True)
    labels = table.labels.tolist() if for_labels else [photo.label for photo in photos]
    units = [photo.unit for photo in photos] if table.units is None else table.units.tolist()
    rows = zip(photos, labels, units, strict=True)
    return [replace(photo, label="" if label == "-1" else label, unit=unit) for photo, label, unit in rows]


def _top_folder(image: Path, source: Path) -> str:
    return parts[0] if len(parts := image.relative_to(source).parts) > 1 else ""


def _refuse_splits(names: set[str], source: Path) -> None:
    if len(names) > 1 and names <= set(_SPLITS):
        raise ValueError(
            f"{listed(sorted(names))} in {source} are splits, not classes, and a model may have trained on "
            "some; name the folder or the files of one of them"
        )


def _refuse(photos: list[Entry], fault: str) -> None:
    if photos:
        raise ValueError(f"{len(photos)} images ({listed([x.path for x in photos])}) {fault}")
