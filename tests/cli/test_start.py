"""The command starts without torch, and its messages name options."""

import subprocess
import sys
from pathlib import Path

import pytest

from torchsets.cli._messages import with_options

SCRIPT = str(Path(sys.executable).with_name("torchsets"))


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["-m", "torchsets", "--help"], 0, "usage: torchsets"),
        (["-m", "torchsets", "fit", "a", "-o", "b", "--rsik", "1"], 2, "unrecognized arguments: --rsik"),
        pytest.param(
            [SCRIPT, "fit", "--help"],
            0,
            "--risk",
            marks=pytest.mark.skipif(sys.platform == "win32", reason="an .exe"),
        ),
    ],
)
def test_help_and_mistakes_need_no_slow_library(command, status, words):
    result = subprocess.run([sys.executable, "-X", "importtime", *command], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status and words in result.stdout + result.stderr
    assert "argparse" in imported and not imported & {"torch", "numpy"}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("certified for risk=0.05 and delta=0.05 on 9", "certified for --risk 0.05 and --delta 0.05 on 9"),
        ("They can certify risk=0.12. This", "They can certify --risk 0.12. This"),
        ('say trust=["labels"] (--trust labels)', "say --trust labels"),
        ("name it with --label-column (label_column=)", "name it with --label-column"),
        ("skip such files with skip_bad=True (--skip-bad)", "skip such files with --skip-bad"),
        (
            'set separator="" (--separator ""); for paths, separator="/"',
            'set --separator ""; for paths, --separator "/"',
        ),
        ('give separator="/" (--separator) for paths', 'give --separator "/" for paths'),
        ('or calibrate with outputs="probs". If', "or calibrate with --set outputs=probs. If"),
        ("are unknown; give classes=, or labels", "are unknown; give --classes, or labels"),
        ("out of date; call calibrate on the classifier again", "out of date; run torchsets fit again"),
        ("under Conformal(score=LAC(), alpha=0.1)", None),
        ("cannot read runs/risk=0.05 or risk=0.05x.csv", None),
    ],
)
def test_messages_name_options(message, expected):
    assert with_options(message) == (expected or message)
