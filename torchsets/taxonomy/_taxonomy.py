"""A tree of named classes, how its paths are read, and sums over its blocks."""

import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks, files
from torchsets._core.arithmetic import running_sum
from torchsets._core.devices import on_device_of
from torchsets._parts.part import describe
from torchsets.taxonomy._class_files import entries_in
from torchsets.taxonomy._tree import Tree

_Path = tuple[str, ...]
_MAX_DEPTH = 256
_NO_FINER = ", of no finer kind"


class Taxonomy:
    """A tree whose leaves are the classes, in label order.

    Make one with `from_file`, `from_paths` or `from_blocks`. It never changes afterwards.

    Examples:
        >>> tree = ts.Taxonomy.from_paths(["bird/owl", "bird/crow", "fish/cod", "fish/eel"])
        >>> tree.names, tree.blocks.tolist()
        (['owl', 'crow', 'cod', 'eel'], [0, 0, 1, 1])
    """

    def __init__(self, _paths: Sequence[_Path], _ids: Sequence[int] | None = None, _named: bool = True):
        if isinstance(_paths, str | os.PathLike) or not all(isinstance(path, tuple) for path in _paths):
            raise TypeError("make a Taxonomy with Taxonomy.from_file, .from_paths or .from_blocks")
        if not _paths:
            raise ValueError("a taxonomy needs one path or block id for each class, got none")
        self._paths = tuple(_paths)
        self._ids = None if _ids is None else tuple(_ids)
        self._named = _named
        groups = {path[:length] for path in _paths for length in range(1, len(path))}
        # A class that is also a parent is a leaf below its own node.
        self._branches = [(*path, path[-1] + _NO_FINER) if path in groups else path for path in _paths]

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], *, separator: str | None = None, ranks: Sequence[str] | None = None
    ) -> "Taxonomy":
        """Read a UTF-8 file: an `a/b/leaf` line for each class in label order, JSON, or a table of ranks.

        In a table, a column such as `id` or `index` gives the labels. The ranks of biology, and headings such
        as `supercategory`, `group` or `level 1`, are the levels. A column such as `name` or `label` names the
        class, unless `species` tells all classes apart. Slashes divide paths if every name has one, or if at
        least half of the classes share their first group with another.

        Args:
            path: the file.
            separator: what divides the names on a line, or "" if each line is one name. Without it, a file
                that can be read in two ways is refused.
            ranks: the columns of a table that make the tree, from the top: their names, or numbers from 1.
        """
        if isinstance(ranks, str):
            raise TypeError(f"ranks must be a list of columns, such as {ranks.split(',')}; got {ranks!r}")
        text = files.read_text(path).rstrip()
        try:
            entries = entries_in(text, Path(path).suffix.lower(), separator, ranks and list(map(str, ranks)))
            paths = _parse(entries, "line", start=1)
            return cls(_spelled_alike(paths) if separator is None and ranks is None else paths)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @classmethod
    def from_paths(cls, paths: Iterable[str | Sequence[str]]) -> "Taxonomy":
        r"""One path for each class: `"a/b/leaf"` or `("a", "b", "leaf")`. `\/` is a slash within a name."""
        if isinstance(paths, str | os.PathLike | set | frozenset):
            raise TypeError(
                f"paths must be a list in label order, got a {type(paths).__name__}; from_file reads a file"
            )
        return cls(_parse(paths, "class", start=0))

    @classmethod
    def from_blocks(cls, ids: Any) -> "Taxonomy":
        """One block id, an integer of at least 0, for each class. The classes are named "0", "1", …"""
        blocks = checks.integers("ids", ids).tolist()
        checks.class_count(len(blocks))
        if min(blocks, default=0) < 0:
            raise ValueError(f"ids must not be negative, got {min(blocks)}; give every class a block")
        return cls([(str(block), str(label)) for label, block in enumerate(blocks)], blocks, _named=False)

    @property
    def names(self) -> list[str]:
        """The leaves, in label order."""
        return [path[-1] for path in self._paths]

    @property
    def paths(self) -> list[tuple[str, ...]]:
        """The names from the top of the tree down to each class, in label order."""
        return list(self._paths)

    @property
    def depth(self) -> int:
        """The number of names in the longest path."""
        return max(map(len, self._branches))

    @property
    def blocks(self) -> Tensor:
        """Each class's block, [N]: the ids given to `from_blocks`, else numbered by first appearance."""
        if self._ids is not None:
            return torch.tensor(self._ids, device="cpu")
        if self.depth != 2:
            remedy = "use .cut(depth) to choose the level" if self.depth > 2 else "write each as block/class"
            raise ValueError(f"blocks need a taxonomy of two levels, but this one has {self.depth}; {remedy}")
        return self.cut(1).blocks

    def cut(self, depth: int) -> "Taxonomy":
        """A tree of two levels whose blocks are the nodes `depth` levels down, where 1 is the top.

        A leaf at or above that depth is a block of its own.
        """
        depth = checks.integer("depth", depth, 1)
        ids = _by_first_appearance(
            path[:depth] if len(path) > depth else label for label, path in enumerate(self._branches)
        )
        return Taxonomy([("/".join(path[:depth]), path[-1]) for path in self._paths], ids, self._named)

    def reorder(self, names: Iterable[str]) -> "Taxonomy":
        """The same tree with its classes in the order of `names`.

        Where two leaves share a name, give their whole paths, as `"a/b/leaf"`.
        """
        names = list(names)
        checks.same_classes(len(names), len(self), "the taxonomy")
        labels: dict[str, set[int]] = {}
        for label, path in enumerate(self._paths):
            for key in (path[-1], "/".join(path)):
                labels.setdefault(key, set()).add(label)
        for name in names:
            if name not in labels:
                raise ValueError(f"names holds {name!r}, which is not in the taxonomy; spell both alike")
            if len(labels[name]) > 1:
                raise ValueError(f"names holds {name!r}, which fits several classes; give the whole path")
        order = [min(labels[name]) for name in names]
        label, count = Counter(order).most_common(1)[0]
        if count > 1:
            raise ValueError(f"names holds {self._paths[label][-1]!r} {count} times; name each class once")
        ids = None if self._ids is None else [self._ids[label] for label in order]
        if ids is not None and self._named:
            ids = _by_first_appearance(ids)
        return Taxonomy([self._paths[label] for label in order], ids, self._named)

    def per_class(self, values: Any) -> Tensor:
        """Repeat a number for each block over its classes, as [N], such as the `weights` of a reward.

        `values` maps each block's name to its number, or lists the numbers by the ids in `blocks`.
        """
        blocks = self.blocks
        if not isinstance(values, Mapping):
            table = checks.tensor("values", values)
            if table.shape != (count := int(blocks.max()) + 1,):
                raise ValueError(
                    f"values must hold {count} numbers, one for each block; got {list(table.shape)}"
                )
            return table[blocks]
        by_name = {str(name): value for name, value in values.items()}
        if odd := sorted(by_name.keys() ^ {path[0] for path in self._paths}):
            raise ValueError(f"values must name each block and nothing else; it lacks or adds {odd}")
        return checks.tensor("values", [by_name[path[0]] for path in self._paths])

    def nodes(self, mask: Any, probs: Any = None) -> list[list[str]]:
        """Describe each set in `mask` [B, N] by the fewest nodes whose union it is, as in ["fish", "otter"].

        The node with the largest mass in `probs` [B, N] comes first, or the largest node if there are no
        `probs`. A group with a single child has that child's name. The set of all classes is "anything",
        unless one group holds them all. A name that two nodes share gets as much of its path as tells them
        apart, as in "bird/crane".
        """
        weights = None if probs is None else checks.floats("probs", probs)
        mask = checks.mask(mask, weights)
        masses = self._tree.masses(mask.float() if weights is None else weights).T
        rows, nodes = self._tree.cover(mask).nonzero().T
        order = masses[rows, nodes].argsort(descending=True, stable=True)
        names: list[list[str]] = [[] for _ in range(len(mask))]
        for row, node in zip(rows[order].tolist(), nodes[order].tolist(), strict=True):
            names[row].append(self._node_names[node])
        return names

    def mass(self, probs: Any, depth: int) -> tuple[list[str], Tensor]:
        """The K nodes `depth` levels down, where 1 is the top, and their probabilities [B, K], from [B, N].

        They are the blocks of `cut(depth)`, in the order of their first classes.
        """
        probs, depth = checks.probs(probs), checks.integer("depth", depth, 1)
        checks.same_classes(probs.shape[1], len(self), "the taxonomy")
        keys = self.cut(depth).blocks.tolist() if self._ids is None or depth > 1 else self._ids
        ids = torch.tensor(_by_first_appearance(keys), device="cpu")
        paths = dict(zip(ids.tolist(), (path[:depth] for path in self._branches), strict=True))
        masses = probs.new_zeros(len(probs), len(paths)).index_add(1, ids.to(probs.device), probs)
        return _told_apart(list(paths.values())), masses

    @property
    def _given_names(self) -> tuple[str, ...] | None:
        """The names of the classes, or None if the taxonomy was made from block ids and so has none."""
        return tuple(self.names) if self._named else None

    @cached_property
    def _distinct_names(self) -> list[str]:
        counts = Counter(self._paths)
        names = dict(zip(counts, _told_apart(list(counts)), strict=True))
        return [names[path] for path in self._paths]

    @cached_property
    def _tree(self) -> Tree:
        return Tree(
            [path[:-1] for path in self._branches] if self._ids is None else [(i,) for i in self._ids]
        )

    @cached_property
    def _node_names(self) -> list[str]:
        paths = [self._branches[label][:depth] or ("anything",) for label, depth in self._tree.origins]
        if not self._named:
            depths = (depth for _, depth in self._tree.origins)
            return [
                ("block " if depth == 1 else "") + path[-1] for path, depth in zip(paths, depths, strict=True)
            ]
        return _told_apart(paths)

    def _description(self) -> dict[str, Any]:
        if not self._named:
            return {"type": "Taxonomy.from_blocks", "ids": self.blocks.tolist()}
        # After a cut, two blocks can share a name.
        apart = self._ids is not None and len(set(self._ids)) != len({path[0] for path in self._paths})
        blocks = {"blocks": self.blocks.tolist()} if apart else {}
        return {"type": "Taxonomy.from_paths", "paths": describe(self.paths), **blocks}

    def __len__(self) -> int:
        return len(self._paths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Taxonomy) and self._paths == other._paths

    def __hash__(self) -> int:
        return hash(self._paths)

    def __repr__(self) -> str:
        return f"Taxonomy({len(self)} classes, depth {self.depth})"


def require_taxonomy(taxonomy: Any) -> Taxonomy:
    if not isinstance(taxonomy, Taxonomy):
        raise TypeError(
            f"taxonomy must be a Taxonomy, got {type(taxonomy).__name__}; "
            "make one with Taxonomy.from_file, .from_paths or .from_blocks"
        )
    return taxonomy


describe.register(Taxonomy, Taxonomy._description)


def _told_apart(paths: Sequence[_Path]) -> list[str]:
    """For each path, the shortest ending that no other path shares, joined by slashes."""
    names = Counter(path[-1] for path in paths)
    uses = Counter(path[at:] for path in paths if names[path[-1]] > 1 for at in range(len(path)))
    return [
        "/".join(next((path[at:] for at in reversed(range(len(path))) if uses[path[at:]] < 2), path))
        for path in paths
    ]


def _by_first_appearance(keys: Iterable[Hashable]) -> list[int]:
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(key, len(ids)) for key in keys]


def _parse(entries: Iterable[str | Sequence[str]], unit: str, start: int) -> list[_Path]:
    """Split and check the paths. An error names the `unit`, counted from `start`."""
    paths, entries = [], list(itertools.islice(entries, checks.MAX_CLASSES + 1))
    checks.class_count(len(entries))
    for position, entry in enumerate(entries, start):
        parts = entry
        if isinstance(entry, str):
            parts = [part.replace("\\/", "/") for part in re.split(r"(?<!\\)/", entry, maxsplit=_MAX_DEPTH)]
        if not isinstance(parts, Sequence) or not all(isinstance(part, str) for part in parts):
            raise TypeError(f"{unit} {position} must be a path such as 'a/b/leaf', got {entry!r}")
        if len(parts) > _MAX_DEPTH:
            raise ValueError(
                f"{unit} {position} is deeper than the limit of {_MAX_DEPTH} names; merge some levels"
            )
        path = tuple(part.strip() for part in parts)
        if not path or not all(path):
            raise ValueError(
                f"{unit} {position} is blank or has an empty name: {entry!r}; each must be one class's path"
            )
        paths.append(path)
    return paths


def _spelled_alike(paths: list[_Path]) -> list[_Path]:
    """Refuse a group that a slip of typing would split in two. How an accent is encoded does not count.

    A no-break space, as in names copied from a web page, becomes a plain one.
    """
    encoded: dict[str, str] = {}
    paths = [tuple(x.replace("\xa0", " ") for x in path) for path in paths]
    paths = [tuple(encoded.setdefault(unicodedata.normalize("NFC", x), x) for x in path) for path in paths]
    spelled: dict[_Path, str] = {}
    for group in dict.fromkeys(path[:length] for path in paths for length in range(1, len(path))):
        key = re.sub(r"[\s\u200b\ufeff]|\.$", "", unicodedata.normalize("NFKC", group[-1]).casefold())
        if (other := spelled.setdefault((*group[:-1], key), group[-1])) != group[-1]:
            raise ValueError(
                f"{other!r} and {group[-1]!r} would be two groups; spell them alike. If they are two, give "
                'separator="/" (--separator) for paths, or ranks= (--ranks) for a table'
            )
    return paths


class Blocks:
    """The K blocks of N classes. Work and memory are O(N + K log N) a row, however uneven the blocks are."""

    def __init__(self, taxonomy: Taxonomy) -> None:
        blocks = require_taxonomy(taxonomy).blocks
        _, self._ids, sizes = blocks.unique(return_inverse=True, return_counts=True)
        self._order = self._ids.argsort(stable=True)
        self._count = len(sizes)
        # Each step adds neighbouring columns of one block. An odd one out is paired with a column of zeros.
        self._steps: list[tuple[Tensor, Tensor]] = []
        columns = self._order
        while sizes.max() > 1:
            pairs = [F.pad(c, (0, len(c) % 2), value=len(columns)) for c in columns.split(sizes.tolist())]
            left, right = torch.cat(pairs).view(-1, 2).T.contiguous()
            self._steps.append((left, right))
            columns, sizes = torch.arange(len(left), device="cpu"), (sizes + 1) // 2

    def ids(self, reference: Tensor) -> Tensor:
        """Each class's block in 0…K−1, as [N] on the device of `reference` [B, N]."""
        checks.same_classes(reference.shape[1], len(self._ids), "the taxonomy")
        return on_device_of(self._ids, reference)

    def sum(self, x: Tensor) -> Tensor:
        """Sum `x` [B, N] within each block to [B, K], in a fixed order."""
        checks.same_classes(x.shape[1], len(self._ids), "the taxonomy")
        if not self._steps:
            return _columns(x, self._order)
        for left, right in self._steps:
            x = F.pad(x, (0, 1))
            x = _columns(x, left) + _columns(x, right)
        return x

    def spread(self, x: Tensor) -> Tensor:
        """Give each class its block's value: [B, K] to [B, N]."""
        return _columns(x, self._ids)

    def masses(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        """The mass inside and outside each class's block, both [B, N].

        The outside is a sum of the other blocks: 1 − inside would lose it when the inside is near 1.
        """
        inside = self.sum(probs)
        before = F.pad(running_sum(inside)[:, :-1], (1, 0))
        after = F.pad(running_sum(inside.flip(1))[:, :-1], (1, 0)).flip(1)
        return self.spread(inside), self.spread(before + after)

    def top_classes(self, probs: Tensor) -> Tensor:
        """The mask [B, N] of each block's one most probable class, the lowest index among ties."""
        rows, classes = probs.shape
        ids = self.ids(probs).expand(rows, classes)
        largest = probs.new_zeros(rows, self._count).scatter_reduce(1, ids, probs, "amax")
        index = torch.arange(classes, device=probs.device, dtype=torch.int32)
        candidates = torch.where(probs == self.spread(largest), index, classes)
        lowest = candidates.new_full((rows, self._count), classes).scatter_reduce(1, ids, candidates, "amin")
        return index == self.spread(lowest)


def _columns(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(1, on_device_of(index, x).expand(x.shape[0], -1))
