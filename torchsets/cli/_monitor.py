"""`torchsets monitor`."""

import hashlib
import json
import sys
from argparse import Namespace
from pathlib import Path

from torchsets.cli import _inputs
from torchsets.monitoring._monitor import Monitor, is_new
from torchsets.outputs._outputs import Outputs, values_of

ALARM = 3
"""The exit status."""


def monitor(options: Namespace) -> None:
    _inputs.check_target(
        options.state, options.predictor, options.outputs, options.labels, options.checkpoint, options.map
    )
    classifier, outputs = _inputs.predictor_and_outputs(options)
    if Path(options.state).exists():
        watcher = Monitor.load(options.state, classifier)
        if options.delta not in (None, watcher.delta):
            raise ValueError(f"{options.state} began with --delta {watcher.delta:g}, which cannot be changed")
    else:
        watcher = Monitor(classifier, 0.05 if options.delta is None else options.delta)
    new_rows = is_new(watcher, _key(outputs, b"rows"))
    new_labels = outputs.labels is not None and is_new(watcher, _key(outputs, b"labels"))
    if counted := new_rows or new_labels:
        watcher.update(outputs, late=options.late or not new_rows).save(options.state)
    else:
        _inputs.say(
            f"torchsets: warning: {options.outputs} was fed before, so its rows are not counted again"
        )
    rows, labelled = watcher.rows
    found = {"alarm": watcher.alarm, "counted": counted, "rows": rows, "labelled_rows": labelled}
    more = {"findings": watcher.findings, "evidence": watcher.evidence, "summary": watcher.summary}
    print(json.dumps(found | more) if options.as_json else watcher.summary, flush=True)
    if watcher.alarm:
        sys.exit(ALARM)


def _key(outputs: Outputs, purpose: bytes) -> int:
    """Of what the rows hold, whatever their names and order."""
    if outputs.paths is not None and all(Path(path).is_file() for path in outputs.paths.tolist()):
        rows = [hashlib.sha256(Path(path).read_bytes()).digest() for path in outputs.paths.tolist()]
    else:
        rows = [row.tobytes() for row in values_of(outputs).float().numpy(force=True)]
    return int.from_bytes(
        hashlib.sha256(b"".join([purpose, *sorted(rows)])).digest()[:8], "little", signed=True
    )
