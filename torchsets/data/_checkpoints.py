"""Find a network's weights in a file as trainers save it, and put them into the network."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from torchsets._core import pickles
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
        """`other_shapes` has a key, the file's shape and the model's for each."""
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
    """As `tensors_in` gives them. The format is known by the first bytes, whatever the name."""
    with path.open("rb") as file, torch.device("cpu"):
        start = file.read(32)
        is_torch = pickles.is_torch_file(start)
        try:
            if not is_torch and len(start) == 32 and start[8:9] != b"{":
                is_pointer = start.startswith(b"version https://git-lfs")
                raise NotImplementedError(
                    "only a pointer of Git LFS (run git lfs pull)"
                    if is_pointer
                    else "damaged, or of another kind"
                )
            file.seek(0)
            return pickles.tensors_in(file) if is_torch else {"": load_file(path)}
        except NotImplementedError as error:
            raise ValueError(
                f"{path} is {error}; a checkpoint is a file of weights from torch.save or safetensors. Give "
                "a .pt2 or .onnx file as the model itself"
            ) from error
        except MemoryError:
            raise
        except Exception as error:  # Each reader fails on a damaged file in many ways of its own.
            raise ValueError(f"{path} is damaged ({error!s:.200}); copy or save it again") from error
