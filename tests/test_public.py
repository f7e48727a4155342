"""Whatever was once public still takes the same calls."""

import dataclasses
import inspect
from pathlib import Path

from torch import nn

import torchsets as ts
from torchsets.cli import _options

ROOT = Path(__file__).parents[1]


def public(module=ts, prefix="", members=True):
    """Each public name, with its function or class, or None for an attribute."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value, f"{name}.", members)
            continue
        yield prefix + name, value
        if members and inspect.isclass(value):
            own = {
                key for kind in value.__mro__ if kind.__module__.startswith("torchsets") for key in vars(kind)
            }
            fields = (
                {field.name for field in dataclasses.fields(value)}
                if dataclasses.is_dataclass(value)
                else set()
            )
            inherited = set(dir(nn.Module)) - {"forward", "to"}
            for key in sorted(key for key in (own | fields) - inherited if key[0] != "_"):
                member = getattr(value, key, None)
                yield (
                    f"{prefix}{name}.{key}",
                    member if inspect.isroutine(member) and key not in fields else None,
                )


def signatures():
    """For each name, its arguments in order. `*` marks a keyword-only one, and `=` one with a default."""
    found = {}
    for name, value in public():
        callable_ = value is not None and value is not ts.NotCalibratedError
        parameters = inspect.signature(value).parameters.values() if callable_ else ()
        found[name] = [
            "*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
            for p in parameters
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name != "self" and p.name[0] != "_"
        ]
    for name, parser in _options.parser()._subparsers._group_actions[0].choices.items():
        found[f"command.{name}"] = [
            "*" * bool(action.option_strings) + flag + "=" * (not action.required)
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        ]
    return found


def positional(arguments):
    return [argument.rstrip("=") for argument in arguments if argument[0] != "*"]


def test_released_calls_keep_working():
    now = signatures()
    for line in (ROOT / "tests/stored/signatures.txt").read_text().splitlines():
        name, *then = line.split()
        assert positional(now[name])[: len(positional(then))] == positional(then), name
        assert all(argument in now[name] or argument + "=" in now[name] for argument in then), name
        assert all(argument.endswith("=") for argument in set(now[name]) - set(then)), name
