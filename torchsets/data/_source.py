"""Where rows come from: a model on one input, or on each batch of a loader."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from torchsets._core import checks
from torchsets._core.checks import Checker
from torchsets._core.errors import Trust, rows_from
from torchsets._core.modules import device_of, evaluating
from torchsets._core.progress import bar
from torchsets._parts.fingerprints import weights_digest
from torchsets.data import _loaders
from torchsets.data._batch import Batch, Piece, Rows
from torchsets.data._cores import in_pieces
from torchsets.data._folders import ImageLoader, as_decoded_by
from torchsets.data._kinds import Kind
from torchsets.data._model import Features, View, moved, require_logits, rows_in, run_once
from torchsets.data._origin import Origin, origin_of
from torchsets.data._outputs import (
    Outputs,
    as_features,
    as_view_logits,
)
from torchsets.data._photo_copies import thumbnails
from torchsets.taxonomy._names import Names, check_order, first_fitting

_NO_FIELDS: dict[str, torch.Tensor] = {}
Unpack = Callable[[Any], tuple[Any, ...]]


@dataclass(frozen=True, kw_only=True)
class Source:
    """A model, and how to run it. With no model, the input is the outputs themselves.

    Attributes:
        view_names: by which stored outputs are recognised.
        per_row: the names of the values per row to take from a loader's batches.
        names: the lists of class names that are known, by where each is from, the most trusted first.
        names_rows: whether the outputs are for the classes of the loader's data set.
        distributed: whether the processes of an initialised `torch.distributed` divide a loader's batches.
        trust: the checks that the user has overruled.
    """

    model: nn.Module | None
    kind: Kind
    features: Features | None = None
    views: Sequence[View] | None = None
    view_names: tuple[str, ...] | None = None
    per_row: tuple[str, ...] = ()
    names: Mapping[str, Names | None]
    unpack: Unpack | None = None
    progress: bool = True
    distributed: bool = True
    names_rows: bool = True
    trust: Trust = ()

    def has_peers(self) -> bool:
        return self.distributed and _loaders.has_peers()

    def run(self, x: Any, checker: Checker) -> Batch:
        """The checked outputs for one input, on the model's device."""
        if (
            self.model is None
            and type(x) is torch.Tensor
            and x.ndim == 2
            and x.shape[1] > 1
            and not x.requires_grad
        ):
            fields, values = _NO_FIELDS, x  # The usual input without a model needs nothing done to it.
        else:
            values = (fields := self._fields(x))[self.kind.field]
        self.kind.check_values(values, checker, sniff="logits" not in self.trust)
        batch = Batch(values, self.kind)
        if "features" in fields:
            batch.features = as_features(fields["features"], values, checker)
        if "view_logits" in fields:
            batch.view_logits = as_view_logits(fields["view_logits"], values, self.kind.multilabel, checker)
        return batch

    def collect(self, loader: Iterable[Any]) -> Outputs:
        """All the rows of a loader, on the CPU."""
        return self.joined(self.read(loader), loader)

    def joined(self, pieces: Iterable[Piece], loader: object) -> Outputs:
        """The `Outputs` of all the batches that `read` gave, with the copies among them."""
        rows = Rows()
        for piece in pieces:
            rows.add(piece.outputs._columns(), piece)
        outputs = piece.outputs._with(rows.joined(), {"paths": rows.paths} if rows.paths else {})
        outputs.origin = self.origin(loader)
        return outputs

    def origin(self, loader: object = None) -> Origin | None:
        """That of the outputs which the model gives now, for the rows of this loader."""
        if self.model is None:
            return None
        layers = self.features and self.features.layers
        return as_decoded_by(loader, origin_of(self.model, weights_digest(self.model), layers))

    def read(self, loader: Iterable[Any], may_be_empty: bool = False) -> Iterator[Piece]:
        """Each batch that has rows."""
        _loaders.require_loader(loader)
        own_names = _loaders.dataset_names(loader) if self.names_rows else {}
        check_order({**self.names, **own_names})
        # The data set's names come first: they say what the labels mean.
        names, divided = [*own_names.values(), *self.names.values()], self.has_peers()
        learns = self.kind.field == "features"

        def result(batch: Any) -> Piece | ValueError:
            x, labels, per_row = self._parts(batch)
            units = per_row.pop("units", [])
            try:
                fields: Any = self._fields(x) | {"views": self.view_names if self.model is not None else None}
                count = fields[self.kind.field].shape[1:2].numel()
                fields["classes"] = (
                    next(filter(None, names), None) if learns else first_fitting(count, *names)
                )
                fields["paths"] = batch.paths if isinstance(batch, _loaders.BatchWithPaths) else None
                outputs = Outputs(**fields, labels=labels, per_row=per_row, multilabel=self.kind.multilabel)
            except ValueError as error:
                return error  # Raised below, where it is known how many rows came before.
            if divided:  # A copy is pickled without the rest of the memory that a tensor may be a view of.
                outputs = outputs._with(
                    {k: v.to("cpu", copy=True) for k, v in outputs._columns().items()},
                    outputs._texts(),
                )
            thumbs = thumbnails(x)
            return Piece(
                outputs,
                units.tolist() if hasattr(units, "tolist") else list(units),
                thumbs if thumbs is not None and len(thumbs) == len(outputs) else None,
            )

        total = None if divided else operator.length_hint(loader) or None
        examples: Iterator[list[int]] = iter(())
        if _loaders.may_repeat_rows(loader):
            own = loader.batch_sampler or ()
            batches = _loaders.index_batches(loader)[0] if divided else list(map(list, own))
            examples = iter(_loaders.example_numbers(loader.dataset, batches))
            loader = _loaders.with_batches(loader, batches)
        results: Iterator[Piece | ValueError]
        if type(loader) is ImageLoader:
            results = loader.map(result, divided)
        else:
            results = _loaders.divided_map(result, loader, self._parts) if divided else map(result, loader)
        shown = self.progress and not (divided and torch.distributed.get_rank())
        rows = 0
        for found in bar(results, "model", shown, total=total):
            if isinstance(found, ValueError):
                with rows_from(rows):
                    raise found
            rows, numbers = rows + len(found.outputs), next(examples, [])
            if len(
                found.outputs
            ):  # A collate function may have dropped rows, and then their places are lost.
                yield replace(found, examples=numbers) if len(numbers) == len(found.outputs) else found
        if not (rows or may_be_empty):
            raise ValueError("the loader gave no rows; it is empty, or an iterator that was already used up")
        if divided and len(set(_loaders.from_each(lambda: weights_digest(self.model)))) > 1:
            raise ValueError(
                "the model's weights or statistics differ between the processes, so the outputs are those of "
                "no single model; broadcast its state_dict first"
            )

    def _parts(self, batch: Any) -> tuple[Any, Any, dict[str, Any]]:
        return _loaders.split_batch(
            batch if self.unpack is None else self.unpack(batch), (*self.per_row, "units")
        )

    def _fields(self, x: Any) -> dict[str, torch.Tensor]:
        """The tensors of `Outputs` for one input, unchecked. Views are averaged."""
        field = self.kind.field
        if self.model is None:
            x = checks.tensor(field, x)
            return {field: self.kind.with_both_classes(x.detach() if x.requires_grad else x)}
        if field != "features":
            require_logits(self.model)
        x = moved(x, device_of(self.model))
        with torch.no_grad(), evaluating(self.model):
            if self.views is None:
                return self._pass(self.model, x)
            passes = [self._pass(self.model, view(x)) for view in self.views]
        stacks = {
            name: checks.floats(name, torch.stack([one[name] for one in passes], 1)) for name in passes[0]
        }
        means = {name: x.mean(1) for name, x in stacks.items()}
        return means if field == "features" else means | {"view_logits": self.kind.logits(stacks[field])}

    def _pass(self, model: nn.Module, x: Any) -> dict[str, torch.Tensor]:
        fields = in_pieces(lambda x: run_once(model, x, self.kind.field, self.features), model, x)
        values = fields[self.kind.field]
        rows = rows_in(x) if values.ndim < 2 else None
        return fields | {self.kind.field: self.kind.with_both_classes(values, rows)}
