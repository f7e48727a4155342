"""Read arrays and text without running code, and write a file whole or not at all."""

import os
import pickle
import re
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

Name = str | os.PathLike[str]
FileKind = Literal["predictor", "outputs", "monitor", "report", "export"]
MAX_TEXT_BYTES = 64 * 2**20
MAX_HEADER_BYTES = 100_000_000
_KINDS: dict[FileKind, tuple[str, bytes]] = {
    "predictor": ("a predictor", rb'.{8}\{.*?"format": ?"torchsets predictor"'),
    "monitor": ("the state of a monitor", rb'.{8}\{.*?"format": ?"torchsets monitor"'),
    "outputs": (
        "a file of outputs",
        rb"PK\x03\x04.{26}format_version\.npy.{,256}(logits|probs|features)\.npy",
    ),
    "report": ("a report", rb"\s*<!doctype html>.{,512}<title>torchsets report"),
    "export": ("an exported predictor", rb"\x08.\x12\x09torchsets"),
}
"""What each kind of file that torchsets writes is called, and how it begins, even if its end is lost."""
_OBJECTS = (
    "has the dtype object, which only unpickling could read, and that can run code; save it as "
    "array.astype(str) or array.astype(int)"
)


def writable(path: Name, kind: FileKind | None = None) -> Path:
    """The file that `path` names, through any link. It is refused if a file of `kind` may not replace it."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {Path(path).parent} does not exist")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is a folder or a device; give the name of a file")
    if kind and target.exists() and target.stat().st_size and (found := _kind_of(target)) != kind:
        what = _KINDS[found][0] if found else "a file that torchsets did not write, or no longer recognises"
        raise ValueError(
            f"cannot write {_KINDS[kind][0]} to {path}: that is {what}, and it would be lost; write to "
            "another file, or remove that one first"
        )
    return target


def _kind_of(path: Path) -> FileKind | None:
    with path.open("rb") as file:
        start = file.read(1024)
        if start[8:9] == b"{":  # The header of a safetensors file has its keys in any order.
            start += file.read(min(int.from_bytes(start[:8], "little"), MAX_HEADER_BYTES))
    return next((kind for kind, (_, mark) in _KINDS.items() if re.match(mark, start, re.DOTALL)), None)


def write_whole(path: Name, write: Callable[[BinaryIO], object]) -> None:
    """Let `write` fill a draft, which then takes the place of `path`, with its permissions.

    A draft of a `FileKind` replaces only an empty file or one of the same kind. Drafts that killed processes
    left for this path are removed. A writer whose draft went with them, because another was quicker, writes
    again.
    """
    target = writable(path)
    prefix = f".torchsets-{zlib.crc32(os.fsencode(target.name)):08x}-"
    while True:
        draft = target.with_name(prefix + secrets.token_hex(8))
        try:
            with draft.open("xb") as file:
                with suppress(OSError):  # There is no earlier file, or the file system has no modes.
                    shutil.copymode(target, draft)
                write(file)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                writable(path, _kind_of(draft))
                draft.replace(target)
                break
        finally:
            draft.unlink(missing_ok=True)
    for litter in target.parent.glob(prefix + "*"):
        with suppress(OSError):
            litter.unlink()
    with suppress(OSError):  # Windows cannot open a folder, and some file systems cannot sync one.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def relative_path(path: Name, folder: Name) -> str:
    """The way from `folder` to `path`, as in ./a/b or ../a. From another drive it is just the last name."""
    try:
        way = Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:
        way = Path(path).name
    return way if way.startswith(".") else f"./{way}"


def read_text(path: Name) -> str:
    """A UTF-8 file, with or without a byte-order mark."""
    if (size := Path(path).stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(
            f"{path} has {size} bytes, above the limit of {MAX_TEXT_BYTES} for a class file or config"
        )
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error


def read_npz(path: Name) -> dict[str, Any]:
    with _reading(path, "an .npz archive of plain arrays", "Outputs.save or numpy.savez") as file:
        with zipfile.ZipFile(file) as archive:
            objects = [name for name in archive.namelist() if _holds_objects(archive.open(name))]
        if not objects:
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    raise ValueError(f"{path}: the array {objects[0].removesuffix('.npy')!r} {_OBJECTS}")


def read_arrays(path: Name) -> dict[str, Any]:
    """The arrays in a file of the type that its suffix names. One without a name is under ""."""
    suffix = Path(path).suffix.lower()
    with Path(path).open("rb") as file:
        is_saved = re.match(_KINDS["outputs"][1], file.read(1024), re.DOTALL)
    if suffix == ".npz" or is_saved:  # `Outputs.save` takes any name.
        return read_npz(path)
    if suffix == ".npy":
        with _reading(path, "an .npy file of numbers", "numpy.save") as file:
            if not _holds_objects(file):
                file.seek(0)
                return {"": np.lib.format.read_array(file, allow_pickle=False)}
        raise ValueError(f"{path} {_OBJECTS}")
    if suffix not in (".safetensors", ".pt", ".pth"):
        raise ValueError(
            f"{path} must be an .npz, .npy, .pt, .safetensors, .csv, .tsv, .parquet or .json file; convert "
            "it, as with numpy.save, or save it as CSV"
        )
    if suffix == ".safetensors":
        with _reading(path, "a safetensors file", "safetensors.torch.save_file"), torch.device("cpu"):
            return dict(load_file(path))
    kind, writer = "a tensor or a dict of tensors", 'torch.save({"logits": …, "labels": …}, path)'
    with _reading(path, kind, writer) as file:
        try:
            found = torch.load(file, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            if not zipfile.is_zipfile(file):
                raise
            found = None  # The archive is whole.
    if not isinstance(found, Tensor | Mapping):
        raise ValueError(
            f"{path} is not {kind}: it holds other objects, and reading those could run code; write it with "
            f"{writer}. If it has a model's weights, give it as --checkpoint"
        )
    return {"": found} if isinstance(found, Tensor) else {str(name): x for name, x in found.items()}


def _holds_objects(array_file: IO[bytes]) -> bool:
    return b"'descr': '|O'" in array_file.read(64)


@contextmanager
def _reading(path: Name, kind: str, writer: str) -> Iterator[BinaryIO]:
    with Path(path).open("rb") as file:
        try:
            yield file
        except MemoryError as error:
            raise ValueError(f"{path} is too large for memory, or its header is damaged ({error})") from error
        except Exception as error:  # Each reader fails on a damaged file in many ways of its own.
            # torch's message advises turning its protection off.
            cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({error!s:.200})"
            raise ValueError(
                f"{path} is truncated, or is not {kind}{cause}; write it with {writer}"
            ) from error
