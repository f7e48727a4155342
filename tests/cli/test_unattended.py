"""Jobs that run at once, are killed, or have nobody to read what they print."""

import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

import torchsets as ts
from samples import honest
from torchsets import cli

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
# Runs that stop between reading the state and writing it, until they are given a line.
PAUSING = """
import sys
from torchsets import Monitor, cli

def paused(*arguments, load=Monitor.load):
    monitor = load(*arguments)
    print("loaded", file=sys.stderr, flush=True)
    sys.stdin.readline()
    return monitor

Monitor.load = paused
while sys.stdin.readline():
    cli.main(["monitor", "p", "quiet.npz", "--state", "s"])
"""
ALARMS = ["monitor p bad.npz --state s", "monitor p bad.npz --state s --json", "evaluate p bad.npz --strict"]


@pytest.fixture(autouse=True)
def files(seeded, in_tmp):
    rule = ts.Conformal(ts.scores.LAC(), 0.1)
    ts.save(ts.SetClassifier(None, rule, classes=list("abcdeé")).calibrate(honest(2000)), "p")
    honest(300).save("quiet.npz")
    rows = honest(500)
    ts.Outputs(logits=rows.logits, labels=rows.labels.masked_fill(rows.labels < 3, 5)).save("bad.npz")


def state():
    monitor = ts.Monitor.load("s", ts.load("p"))
    return monitor.alarm, monitor.rows[0]


@pytest.mark.slow
def test_runs_take_turns_and_one_that_is_killed_holds_nobody_up():
    ts.Monitor(ts.load("p")).save("s")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0, "env": ENVIRONMENT}
    with ThreadPoolExecutor(1) as pool, subprocess.Popen([sys.executable, "-c", PAUSING], **pipes) as other:
        for release in (lambda: other.stdin.write(b"\n"), other.kill):
            other.stdin.write(b"\n")
            assert other.stderr.readline().strip() == b"loaded"
            own = pool.submit(cli.main, ALARMS[0].split())
            assert not wait([own], 0.5).done
            release()
            assert own.exception(60).code == 3 and state() == (True, 800)


def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w")


@pytest.mark.parametrize("command", ALARMS)
@pytest.mark.parametrize("kind", ["closed", "broken", "ascii"])
def test_an_alarm_has_its_status_whatever_becomes_of_the_output(command, kind):
    with broken_pipe() as one, broken_pipe() as other:
        narrow = io.TextIOWrapper(io.BytesIO(), "ascii")
        out, err = {"closed": (None, None), "broken": (one, other), "ascii": (narrow, narrow)}[kind]
        for _ in range(2):  # The second run of a monitor also warns.
            with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit, match="3"):
                cli.main(command.split())
    assert "monitor" not in command or state() == (True, 500)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it needs a POSIX shell")
def test_the_process_has_that_status_too():
    with broken_pipe() as out:
        command = ["sh", "-c", f'"$0" -m torchsets {ALARMS[0]} 2>&-', sys.executable]
        assert subprocess.run(command, stdout=out, env=ENVIRONMENT).returncode == 3


def test_without_an_alarm_only_a_result_that_is_lost_is_a_mistake(capsys):
    with broken_pipe() as out:
        for stream in (out, None):
            with redirect_stdout(stream):
                cli.main(["monitor", "p", "quiet.npz", "--state", "s"])
                cli.main(["predict", "p", "quiet.npz", "--format", "csv"])
    assert state() == (False, 300)
    with Path("p").open() as read_only, redirect_stdout(read_only), pytest.raises(SystemExit, match="1"):
        cli.main(["evaluate", "p", "quiet.npz"])
    assert "not writable" in capsys.readouterr().err
