"""`torchsets export`."""

import sys
from argparse import Namespace
from typing import Any

from torchsets.cli import _inputs
from torchsets.storage._export import export as export_to
from torchsets.storage._predictor import load


def export(options: Namespace) -> None:
    _inputs.check_target(options.output, "export", options.predictor, options.checkpoint, *options.rows)
    classifier = load(options.predictor, stored_outputs=True, progress=False, trust=options.trust)
    origin = classifier._calibrated_origin()
    data: Any = options.rows or None
    if data and not _inputs.are_images(options, *data):
        classifier, data = _inputs.predictor_for_outputs(options, data[0], labelled=False)
    elif data or options.model or options.checkpoint or (origin and origin.name):
        classifier = _inputs.predictor_for_images(options, progress=sys.stderr.isatty())
    found = export_to(classifier, options.output, data)
    rows = ("" if data else "made-up ") + ("photos" if found["inputs"] == ["image"] else "rows")
    print(f"Wrote {options.output}, from {' and '.join(found['inputs'])} to {', '.join(found['outputs'])}.")
    print(f"It answers as the predictor does on {found['agreed']} of {found['rows']} {rows}.")
    for guarantee in classifier.guarantees:
        print(guarantee.text)
