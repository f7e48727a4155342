"""Find a network's weights in a file as trainers save it, and put them into the network.

`torch.load(weights_only=True)` refuses a whole file for one unknown object, and a trainer's checkpoint holds
many. Here each such object becomes a placeholder, so nothing that the file names is run.
"""

import io
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from torchsets._core.errors import warn
from torchsets._core.files import Name
from torchsets.taxonomy._matching import listed

_AVERAGED = re.compile(r"EMA|SWA|(?i:(?<![a-z])(ema|swa|shadow|average|averaged|(?<!exp_)avg)(?![a-z]))")
_USUAL = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
"""Where there are several sets of weights of one kind, the first of these entries has the model's."""
_NOT_WEIGHTS = re.compile(r"hyper_parameters\.|optimizer\.|callbacks\.StochasticWeightAveraging\.")
"""Lightning's callback puts its average into the `state_dict` itself, once that is fit for use."""
_FOR_TRAINING = re.compile(r"loss|criterion|metric|teacher|optim|sched", re.IGNORECASE)
OWN_ARCHITECTURE = "for an architecture of your own, use py:module:function as the model"


class Checkpoint:
    """The tensors of a file, or of a folder from `save_pretrained`.

    Attributes:
        averaged: after `weights_for`, the entry whose averaged weights were taken, if any were.
    """

    def __init__(self, path: Name, takes_averaged: bool) -> None:
        self.path, self._takes_averaged = Path(path), takes_averaged
        self.averaged: str | None = None
        self._beside: dict[str, Tensor] = {}
        found = [entry for file in _files(self.path) for entry in _read(file).items()]
        self._entries = {entry for entry, _ in found}
        self._tensors = {
            key.replace("_orig_mod.", ""): x
            for _, tensors in found
            for key, x in tensors.items()
            if not _NOT_WEIGHTS.match(key)
        }
        if not self._tensors:
            raise ValueError(
                f"{path} holds no tensors, and no other object is read, since that could run code; write it "
                "with torch.save(model.state_dict(), path)"
            )

    def weights_for(self, parameters: Collection[str]) -> dict[str, Tensor]:
        """The `state_dict` that has the most of these names, without the prefix that wrappers gave it."""
        names = {name.replace("_orig_mod.", "") for name in parameters}
        counts = Counter(
            key[:at]
            for key in self._tensors
            for at in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
            if key[at:] in names
        )
        if not counts:
            raise self.misfit(f"it has {listed(list(self._tensors))}, the model {listed(sorted(names))}")
        prefixes = [prefix for prefix, count in counts.items() if count == max(counts.values())]
        averaged = list(filter(self._is_averaged, prefixes))
        plain = [prefix for prefix in prefixes if prefix not in averaged]
        # Lightning's WeightAveraging has the averaged ones as the `state_dict`, which was always taken.
        is_averaged = averaged and (
            self._takes_averaged or not plain or averaged[0].startswith("state_dict.")
        )
        prefix = self._one_of(averaged if is_averaged else plain, prefixes)
        self.averaged = (
            (prefix.removesuffix(".").removesuffix(".module") or "module") if is_averaged else None
        )
        entry = prefix.partition(".")[0]
        self._beside = {
            key: x
            for key, x in self._tensors.items()
            if not key.startswith(tuple(prefixes))
            and (entry not in self._entries & {*_USUAL} or key.startswith(f"{entry}."))
            and not (_FOR_TRAINING.search(key) or _AVERAGED.search(key.removeprefix(f"{entry}.")))
        }
        if self._takes_averaged and not is_averaged:
            self._warn_of_unnamed_averages(prefix)
        state = self._under(prefix, prefixes)
        if is_averaged and len(plain) == 1:  # Some averages leave out the buffers.
            state = self._under(plain[0], prefixes) | state
        return state

    def require_nothing_else(self, mean: Any, std: Any) -> None:
        """Refuse what the wrapper of the network would apply: more layers, or another normalisation."""
        for key, x in self._beside.items():
            own = {"mean": mean, "std": std}.get(re.split(r"[._]", key)[-1])
            if own is not None and x.numel() == 3 and "running" not in key:
                applies = not torch.allclose(
                    x.flatten().float(), x.new_tensor(own, dtype=torch.float32), atol=1e-3
                )
            else:
                applies = x.ndim > 1 and key.endswith("weight")
            if applies:
                raise ValueError(
                    f"{self.path} holds {key} beside the network, so the network alone would not give the "
                    f"outputs of the model that was trained; {OWN_ARCHITECTURE}, or save only the network's "
                    "state_dict"
                )

    def load(self, network: nn.Module, state: Mapping[str, Tensor]) -> None:
        own = network.state_dict()  # It has the versions of the layers, which some ask for.
        names = {key.replace("_orig_mod.", ""): key for key in own}
        state = {names.get(key, key): x for key, x in state.items()}
        self.require_fit(
            [key for key in own if key not in state],
            [key for key in state if key not in own and not _is_left_over(key, network)],
            [
                (key, x.shape, own[key].shape)
                for key, x in state.items()
                if key in own and not nn.parameter.is_lazy(own[key]) and x.shape != own[key].shape
            ],
        )
        own.update({key: x for key, x in state.items() if key in own})
        network.load_state_dict(own)

    def require_fit(
        self, missing: Collection[str], unexpected: Collection[str], other_shapes: Collection[Any]
    ) -> None:
        """Refuse weights that do not fit. Each of `other_shapes` has a key, its shape and the model's."""
        if missing := [key for key in missing if not key.endswith(("num_batches_tracked", "_extra_state"))]:
            raise self.misfit(f"it lacks {listed(sorted(missing))}")
        if unexpected:
            raise self.misfit(f"the model has no {listed(sorted(unexpected))}")
        for key, found, own in other_shapes:
            hint = "; if it was trained at another size, give size= (--size)" if "pos" in key else ""
            raise self.misfit(f"its {key} has the shape {list(found)}, the model's {list(own)}{hint}")

    def misfit(self, how: str) -> ValueError:
        return ValueError(
            f"{self.path} does not fit that model ({how}); name its architecture or, {OWN_ARCHITECTURE}"
        )

    def _is_averaged(self, prefix: str) -> bool:
        if prefix.startswith("state_dict.") and any(
            key.startswith("current_model_state.") for key in self._tensors
        ):
            return True
        is_named = _AVERAGED.search(prefix) and "online" not in prefix
        return bool(is_named) or f"{prefix.removesuffix('module.')}n_averaged" in self._tensors

    def _one_of(self, prefixes: list[str], others: list[str]) -> str:
        usual = ([x for x in prefixes if x.startswith(f"{entry}.")] for entry in _USUAL)
        first, *rest = next(filter(None, usual), prefixes)
        state = self._under(first, others)
        for prefix in rest:
            if not all(torch.equal(x, state.get(key, x)) for key, x in self._under(prefix, others).items()):
                raise ValueError(
                    f"{self.path} holds different weights for that model under {first!r} and {prefix!r}, and "
                    "nothing says which to use; save the state_dict of one of them alone"
                )
        return first

    def _under(self, prefix: str, others: list[str]) -> dict[str, Tensor]:
        within = tuple(other for other in others if len(other) > len(prefix))
        return {
            key.removeprefix(prefix): x
            for key, x in self._tensors.items()
            if key.startswith(prefix) and not key.startswith(within)
        }

    def _warn_of_unnamed_averages(self, prefix: str) -> None:
        for key, x in self._tensors.items():
            if x.ndim > 1 and not key.startswith(prefix) and re.search(r"(?i)\b(ema|shadow)(\b|_)", key):
                warn(
                    f"{self.path} holds averaged weights, such as {key}, but not under the model's names, so "
                    "the plain ones are used; copy the averaged ones into the model, and save its state_dict"
                )
                return


def _is_left_over(key: str, network: nn.Module) -> bool:
    """A buffer that the network computes itself, or a loss or counter that was kept within it."""
    is_buffer = any(key == name for name, _ in network.named_buffers())
    return is_buffer or bool(re.match(r"(loss\w*|criterion)\.|n_averaged$", key))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if found := sorted(path.glob("model*.safetensors")) or sorted(path.glob("pytorch_model*.bin")):
        return found
    raise ValueError(f"{path} is a folder without model.safetensors or pytorch_model.bin; name the file")


def _read(path: Path) -> dict[str, dict[str, Tensor]]:
    """The tensors of each entry of a file. Its format is known by the first bytes, whatever its name."""
    with path.open("rb") as file, torch.device("cpu"):
        start = file.read(32)
        is_torch = start.startswith(b"PK\x03\x04") or _OLD_START in start
        try:
            if not is_torch and len(start) == 32 and start[8:9] != b"{":
                is_pointer = start.startswith(b"version https://git-lfs")
                raise NotImplementedError(
                    "only a pointer of Git LFS (run git lfs pull)"
                    if is_pointer
                    else "damaged, or of another kind"
                )
            file.seek(0)
            return _tensors_in(file) if is_torch else {"": load_file(path)}
        except NotImplementedError as error:
            raise ValueError(
                f"{path} is {error}; a checkpoint is a file of weights from torch.save or safetensors. Give "
                "a .pt2 or .onnx file as the model itself"
            ) from error
        except MemoryError:
            raise
        except Exception as error:  # Each reader fails on a damaged file in many ways of its own.
            raise ValueError(f"{path} is damaged ({error!s:.200}); copy or save it again") from error


# Files from torch.save

_OLD_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)[2:-1]
"""Among the first bytes of the format that torch wrote before 1.6."""


class _Placeholder:
    """Takes the place of any class, function or object, and only keeps what the file puts into it."""

    def __new__(cls, *_: Any, **__: Any) -> "_Placeholder":
        self = super().__new__(cls)
        vars(self).update(entries={}, attributes=None)
        return self

    entries: dict[Any, Any]
    attributes: Any

    def __call__(self, *_: Any) -> "_Placeholder":
        return _Placeholder()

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
    """Only the unpickler that is written in Python can be kept from setting attributes."""

    def find_class(self, module: str, name: str) -> Any:
        return _KNOWN.get(f"{module}.{name}", _Placeholder)

    def _keep_attributes(self: Any) -> None:
        attributes = self.stack.pop()
        if isinstance(self.stack[-1], _Placeholder):
            self.stack[-1].attributes = attributes

    dispatch = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _keep_attributes}


def _tensors_in(file: BinaryIO) -> dict[str, dict[str, Tensor]]:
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
    if not isinstance(value, _Placeholder):
        return value if isinstance(value, dict) else {}
    if not (isinstance(own := value.attributes, dict) and "_parameters" in own):
        return value.entries
    passing = own.get("_non_persistent_buffers_set", ())
    buffers = {name: x for name, x in own["_buffers"].items() if name not in passing}
    return {**own["_parameters"], **buffers, **own["_modules"]}
