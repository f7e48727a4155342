"""`torchsets evaluate`."""

import sys
from argparse import Namespace
from pathlib import Path

from torchsets._core import extras
from torchsets.classifier._verdict import BROKEN, NO_PROMISE
from torchsets.cli import _inputs
from torchsets.cli._monitor import ALARM
from torchsets.cli._predict import allowed_rows, as_json
from torchsets.data._outputs import values_of
from torchsets.report._classes import by_predicted_class
from torchsets.report._findings import Findings
from torchsets.report._page import write_findings


def evaluate(options: Namespace) -> None:
    if options.report is not None:
        sources = options.labels, options.allowed, options.checkpoint, options.map
        _inputs.check_target(options.report, "report", options.predictor, options.outputs, *sources)
        extras.require("report", "matplotlib", "jinja2")
    else:
        _inputs.refuse_options(options, ["embed_photos"], "is for the page that --report writes")
    classifier, outputs = _inputs.predictor_and_outputs(options)
    if options.strict and outputs.labels is None:
        raise ValueError(
            f"--strict tests the promises, which takes labels, and {options.outputs} has none; give them, or "
            "use `torchsets monitor`, which needs none"
        )
    outputs.per_row |= allowed_rows(options, classifier, values_of(outputs).shape[1])(len(outputs))
    found = Findings(classifier, outputs)
    if options.report is not None:
        named, title = {Path(options.predictor).name: found}, Path(options.outputs).name
        write_findings(named, options.report, title, outputs, None, options.embed_photos)
        _inputs.say(f"Wrote {options.report}")
    worst = by_predicted_class(found)[:3] if found.measured and classifier.selector is not None else []
    print(as_json(found.figures) if options.as_json else found.as_text(worst), flush=True)
    if options.strict and found.verdict == NO_PROMISE:
        _inputs.say("torchsets: warning: this predictor promises nothing, so --strict has nothing to test")
    if options.strict and found.verdict == BROKEN:
        sys.exit(ALARM)
