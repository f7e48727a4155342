"""The public names, and what their documentation must hold."""

import dataclasses
import inspect
import re

from torch import nn

import torchsets as ts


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


def test_each_public_class_explains_its_arguments_and_has_an_example():
    lacking = []
    for name, kind in public(members=False):
        if inspect.isclass(kind) and not issubclass(kind, Exception):
            doc = inspect.getdoc(kind)
            arguments = [
                x for x in inspect.signature(kind).parameters if x[0] != "_" and x not in ("args", "kwargs")
            ]
            lacking += [f"{name}({x})" for x in arguments if not re.search(rf"\b{x}\b", doc)]
            lacking += [name] * (">>>" not in doc)
    assert lacking == []
