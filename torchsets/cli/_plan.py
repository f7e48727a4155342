"""`torchsets plan`."""

import dataclasses
import json
from argparse import Namespace

from torchsets.classifier import _plan

_ARGUMENTS = ("alpha", "risk", "delta", "margin", "classes", "accept_rate")


def plan(options: Namespace) -> None:
    found = _plan.plan(**{name: x for name in _ARGUMENTS if (x := getattr(options, name)) is not None})
    print(json.dumps(dataclasses.asdict(found)) if options.as_json else found)
