"""Descriptions: plain data, as in a TOML file, from which the library's objects are built.

`{"type": "Conformal", "alpha": 0.1, "score": {"type": "scores.LAC"}}` describes
`Conformal(scores.LAC(), alpha=0.1)`. `build` and `describe` go from one to the other.
"""

import dataclasses
import inspect
import os
import tomllib
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torchsets import heads, multilabel, rewards, scores, stages, views
from torchsets._core import checks, files
from torchsets._parts.part import describe
from torchsets.calibration import (
    AverageSize,
    Conformal,
    CovariateConformal,
    FullConformal,
    OnlineConformal,
    Tuned,
    WeightedConformal,
)
from torchsets.classifier import SetClassifier
from torchsets.selection import Coarse, Selector, SeleTrainer, Unknown
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy

__all__ = ["build", "describe", "read", "settings", "taxonomy"]

_T = TypeVar("_T")

_MAX_NESTING = 50


def _from_paths(paths: Any, blocks: Any = None) -> Taxonomy:
    taxonomy = Taxonomy.from_paths(paths)
    if blocks is None:
        return taxonomy
    return Taxonomy(taxonomy.paths, checks.integers("blocks", blocks, len(taxonomy)).tolist())


def _cut(taxonomy: Taxonomy, depth: int) -> Taxonomy:
    return require_taxonomy(taxonomy).cut(depth)


_TYPES: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (Conformal, CovariateConformal, WeightedConformal, OnlineConformal)},
    **{kind.__name__: kind for kind in (Tuned, AverageSize, Unknown, Selector, SeleTrainer, SetClassifier)},
    "Coarse": Coarse,
    "FullConformal": FullConformal,
    "Taxonomy.from_paths": _from_paths,
    "Taxonomy.cut": _cut,
    "Taxonomy.from_blocks": Taxonomy.from_blocks,
    **{
        f"{module.__name__.removeprefix('torchsets.')}.{name}": kind
        for module in (rewards, multilabel, scores, heads, stages, views)
        for name in module.__all__
        if not inspect.isabstract(kind := getattr(module, name))
    },
}


def read(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Read a config from a TOML file.

    Args:
        path: the file, in UTF-8.
        overrides: settings such as `training.epochs=3`, which replace those in the file. Each value is read
            as TOML, or as a plain string where it is not valid TOML.

    Examples:
        >>> import pathlib
        >>> _ = pathlib.Path("run.toml").write_text("seed = 1")
        >>> ts.config.read("run.toml", ["training.epochs=3"])
        {'seed': 1, 'training': {'epochs': 3}}
    """
    try:
        table = tomllib.loads(files.read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply; the limit is {_MAX_NESTING} levels") from None
    return overridden(table, overrides)


def overridden(table: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    for override in overrides:
        key, equals, text = override.partition("=")
        *parents, name = (part.strip() for part in key.split("."))
        if not (equals and name):
            raise ValueError(f"an override must be key=value, as in training.epochs=3; got {override!r}")
        target = table
        for parent in parents:
            target = target.setdefault(parent, {})
            if not isinstance(target, dict):
                raise ValueError(f"cannot set {key}, since {parent} is not a table; set {parent} as a whole")
        try:
            target[name] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            target[name] = text.strip()
    return table


def build(description: Any, where: str = "config", /, **defaults: Any) -> Any:
    """Build the object that a description stands for.

    Args:
        description: a table with a `type` and the arguments, or a list of such tables. Any other value is
            returned as it is.
        where: what to call the table in an error.
        defaults: arguments such as `taxonomy=` or `model=`. They go to every constructor that takes them
            and was not given them.

    Examples:
        >>> ts.config.build({"type": "rewards.TopK", "k": 2})
        TopK(k=2)
    """
    if where.count(".") > _MAX_NESTING:
        raise ValueError(f"{where:.60}… is nested too deeply; the limit is {_MAX_NESTING} levels")
    if isinstance(description, list) and any(isinstance(item, Mapping) for item in description):
        return [build(item, f"{where}[{index}]", **defaults) for index, item in enumerate(description)]
    if not (isinstance(description, Mapping) and "type" in description):
        return description
    arguments = dict(description)
    kind = arguments.pop("type")
    if not isinstance(kind, str) or kind not in _TYPES:
        raise ValueError(f"{where}: unknown type {kind!r}; the types are {', '.join(sorted(_TYPES))}")
    arguments = {key: build(value, f"{where}.{key}", **defaults) for key, value in arguments.items()}
    if arguments.get("delta") in ("none", "None"):  # TOML has no such value.
        arguments["delta"] = None
    return _call(_TYPES[kind], arguments, defaults, where)


def taxonomy(source: str | Mapping[str, list[str]], names: Sequence[str] | None = None) -> Taxonomy:
    """The taxonomy that a config names.

    Args:
        source: the path of a class file, or a table with the classes of each block.
        names: the names of the outputs' classes in label order, to which the taxonomy is then matched.

    Examples:
        >>> ts.config.taxonomy({"bird": ["owl"], "fish": ["cod", "eel"]}, ["cod", "owl", "eel"]).paths
        [('fish', 'cod'), ('bird', 'owl'), ('fish', 'eel')]
    """
    if isinstance(source, str):
        found = Taxonomy.from_file(source)
    elif not _fits(source, dict[str, list[str]]):
        raise ValueError(
            f"taxonomy must name a class file, or list the classes of each block; got {source!r:.80}"
        )
    elif names is None:
        raise ValueError("the outputs do not name their classes; set taxonomy to a class file in label order")
    else:
        found = Taxonomy.from_paths((block, leaf) for block in source for leaf in source[block])
    return found if names is None else in_order(found, names)


def in_order(tree: Taxonomy, names: Sequence[str]) -> Taxonomy:
    return tree if list(names) == tree.names else tree.reorder(names)


def settings(kind: type[_T], table: Mapping[str, Any], where: str = "config") -> _T:
    """Fill a dataclass from a table of settings, and refuse unknown keys and wrong types.

    Args:
        kind: the dataclass. Those nested in it are filled from nested tables.
        table: the settings, as `read` returns them.
        where: what to call the table in an error.

    Examples:
        >>> import dataclasses
        >>> ts.config.settings(dataclasses.make_dataclass("Run", [("epochs", int)]), {"epochs": 3})
        Run(epochs=3)
    """
    hints = typing.get_type_hints(kind)
    arguments = dict(table)
    for key in hints.keys() & table.keys():
        hint, value = hints[key], table[key]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
            arguments[key] = settings(hint, value, f"{where}.{key}")
        elif not _fits(value, hint):
            expected = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
            raise ValueError(f"{where}.{key} must be {expected}, got {value!r}")
    return _call(kind, arguments, {}, where)


def _fits(value: Any, hint: Any) -> bool:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return value in options
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in options)
    if origin is list:
        return isinstance(value, list) and all(_fits(item, options[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(item, options[1]) for item in value.values())
    return hint is Any or type(value) is hint or (hint is float and type(value) is int)


def _call(factory: Callable[..., _T], arguments: dict[str, Any], defaults: dict[str, Any], where: str) -> _T:
    # A part with no constructor of its own shows nn.Module's *args and **kwargs.
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(factory).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    if unknown := [key for key in arguments if key not in parameters]:
        raise ValueError(
            f"{where}: unknown key {unknown[0]!r}; the keys are {', '.join(parameters) or 'none'}"
        )
    arguments = {name: value for name, value in defaults.items() if name in parameters} | arguments
    if missing := [name for name, p in parameters.items() if p.default is p.empty and name not in arguments]:
        raise ValueError(f"{where}: the key {missing[0]!r} is missing")
    try:
        return factory(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from error
