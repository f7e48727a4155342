"""`torchsets monitor`."""

import json
import sys
from argparse import Namespace

from filelock import FileLock

from torchsets._core import files
from torchsets._core.errors import warn
from torchsets.cli import _inputs
from torchsets.monitoring._monitor import Monitor

ALARM = 3
"""The exit status."""


def monitor(options: Namespace) -> None:
    _inputs.check_target(
        options.state,
        "monitor",
        options.predictor,
        options.outputs,
        options.labels,
        options.checkpoint,
        options.map,
    )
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
