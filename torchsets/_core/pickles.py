"""The tensors in a file from `torch.save`, whatever else it holds. Nothing that the file names is run.

`torch.load(weights_only=True)` refuses a whole file for one unknown object, and a trainer's checkpoint holds
many. Here each becomes an `Unread`.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
from torch import Tensor

_OLD_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)[2:-1]
"""Among the first bytes of the format that torch wrote before 1.6."""


class Unread:
    """Takes the place of any class, function or object, and only keeps what the file puts into it."""

    def __new__(cls, *_: Any, **__: Any) -> "Unread":
        self = super().__new__(cls)
        vars(self).update(entries={}, attributes=None)
        return self

    entries: dict[Any, Any]
    attributes: Any

    def __call__(self, *_: Any) -> "Unread":
        return Unread()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value

    add = append


_KNOWN: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "__builtin__.set": set,
    "torch.Size": torch.Size,
    "torch.storage.UntypedStorage": torch.UntypedStorage,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
} | {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


class _Unpickler(pickle._Unpickler):
    """The one written in Python, since only there can a file be kept from setting attributes."""

    def find_class(self, module: str, name: str) -> Any:
        return _KNOWN.get(f"{module}.{name}", Unread)

    def _keep_attributes(self: Any) -> None:
        attributes = self.stack.pop()
        if isinstance(self.stack[-1], Unread):
            self.stack[-1].attributes = attributes

    dispatch = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _keep_attributes}


def is_torch_file(start: bytes) -> bool:
    """By its first 32 bytes."""
    return start.startswith(b"PK\x03\x04") or _OLD_START in start


def tensors_in(file: BinaryIO) -> dict[str, dict[str, Tensor]]:
    """For each entry of the file's dict, its tensors, under all the keys that lead to them, joined by dots.

    Tensors that are in no such entry are under "". A whole module counts as its `state_dict`.

    An archive of another kind is a NotImplementedError. A damaged file fails in many other ways.
    """
    is_archive = file.read(4) == b"PK\x03\x04"
    if is_archive:
        _require_plain_archive(file)
    file.seek(0)
    module = SimpleNamespace(
        __name__=__name__, Unpickler=_Unpickler, load=lambda file, **more: _Unpickler(file, **more).load()
    )
    # Given a real file that is no zip archive, torch would first try to unpack it as a tar archive.
    source = file if is_archive else io.BytesIO(file.read())
    content = torch.load(source, "cpu", module, weights_only=False, mmap=False)
    found: dict[str, dict[str, Tensor]] = {}
    for key, value in _children(content).items():
        is_entry = isinstance(content, dict) and not isinstance(value, Tensor)
        found.setdefault(str(key) if is_entry else "", {}).update(_leaves(value, str(key), (id(content),)))
    return found


def _require_plain_archive(file: BinaryIO) -> None:
    with zipfile.ZipFile(file) as archive:
        if not any(name.partition("/")[2] == "data.pkl" for name in archive.namelist()):
            raise NotImplementedError("an archive that torch.save did not write")
        # torch reads flipped bits as weights. It may also have been told to write no checksums.
        if any(entry.CRC for entry in archive.infolist()) and (entry := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {entry} is wrong")
    file.seek(0)
    # Asked of torch's own reader, since torch.load hands such an archive to the TorchScript interpreter.
    if "constants.pkl" in torch._C.PyTorchFileReader(file).get_all_records():
        raise NotImplementedError("a TorchScript program")


def _leaves(value: Any, key: str, above: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield key, value.detach()
    elif id(value) not in above:
        for name, inner in _children(value).items():
            yield from _leaves(inner, f"{key}.{name}", (*above, id(value)))


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not isinstance(value, Unread):
        return value if isinstance(value, dict) else {}
    if not (isinstance(own := value.attributes, dict) and "_parameters" in own):
        return value.entries
    passing = own.get("_non_persistent_buffers_set", ())
    buffers = {name: x for name, x in own["_buffers"].items() if name not in passing}
    return {**own["_parameters"], **buffers, **own["_modules"]}
