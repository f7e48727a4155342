"""`torchsets evaluate`, `monitor` and `plan`."""

import dataclasses
import json
import sys
from argparse import Namespace
from pathlib import Path

from filelock import FileLock

from torchsets._core import extras, files
from torchsets._core.errors import warn
from torchsets.assessment import _plan
from torchsets.assessment._monitor import Monitor
from torchsets.assessment._verdict import BROKEN, NO_PROMISE
from torchsets.cli import _inputs
from torchsets.cli._predict import allowed_rows, as_json
from torchsets.data._logs import LOG
from torchsets.report._findings import Findings, by_predicted_class
from torchsets.report._page import write_findings

ALARM = 3
"""The exit status."""


def monitor(options: Namespace) -> None:
    sources = options.predictor, options.outputs, options.labels, options.checkpoint, options.map
    _inputs.check_target(options.state, "monitor", *sources)
    classifier, outputs = _inputs.predictor_and_outputs(options)
    state = files.writable(options.state)
    # Saving replaces the state's file, so the lock is on another.
    with FileLock(state.with_name(f".{state.name}.torchsets-lock")):
        if state.exists():
            watcher = Monitor.load(options.state, classifier)
            if options.delta not in (None, watcher.delta):
                raise ValueError(
                    f"{options.state} began with --delta {watcher.delta:g}, which cannot be changed"
                )
        else:
            watcher = Monitor(classifier, 0.05 if options.delta is None else options.delta)
        before = watcher.rows
        watcher.update(outputs, outputs._some_labels, late=options.late).save(options.state)
    if not (counted := watcher.rows != before):
        warn(f"{options.outputs} was fed before, so its rows are not counted again")
    rows, labelled = watcher.rows
    found = {"alarm": watcher.alarm, "counted": counted, "rows": rows, "labelled_rows": labelled}
    more = {"findings": watcher.findings, "evidence": watcher.evidence, "summary": watcher.summary}
    print(json.dumps(found | more) if options.as_json else watcher.summary, flush=True)
    if watcher.alarm:
        sys.exit(ALARM)


def evaluate(options: Namespace) -> None:
    if options.report is not None:
        sources = options.labels, options.allowed, options.checkpoint, options.map
        _inputs.check_target(options.report, "report", options.predictor, options.outputs, *sources)
        extras.require("report", "matplotlib", "jinja2")
    else:
        _inputs.refuse_options(options, ["embed_photos"], "is for the page that --report writes")
    classifier, outputs = _inputs.predictor_and_outputs(options)
    if outputs.form == LOG:
        _inputs.refuse_options(options, ["allowed"], "cannot change the answers in a log")
    if options.strict and outputs.labels is None:
        raise ValueError(
            f"--strict tests the promises, which takes labels, and {options.outputs} has none; give them, or "
            "use `torchsets monitor`, which needs none"
        )
    outputs.per_row |= allowed_rows(options, classifier, outputs._class_count)(len(outputs))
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


_ARGUMENTS = ("alpha", "risk", "delta", "margin", "classes", "accept_rate", "labels")


def plan(options: Namespace) -> None:
    found = _plan.plan(**{name: x for name in _ARGUMENTS if (x := getattr(options, name)) is not None})
    print(json.dumps(dataclasses.asdict(found)) if options.as_json else found)
