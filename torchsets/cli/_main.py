"""The command line: its arguments, and how it reports a mistake. The work is in `_commands.py`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from torchsets._core import __version__
from torchsets.cli import _commands

_FILES = """\
A file of outputs is an .npz, .safetensors or .pt (a dict of tensors) that holds
`logits` or `probs`, of shape [rows, classes], and `labels`, numbered from 0.
An .npy, or a lone tensor, holds just the logits or probabilities."""

_EXAMPLES = {
    "fit": [
        "torchsets fit heldout.npz -o predictor.safetensors --alpha 0.05",
        "torchsets fit logits.npy --labels labels.npy -o predictor.safetensors --config my.toml",
    ],
    "predict": ["torchsets predict predictor.safetensors new.npy > sets.jsonl"],
    "evaluate": ["torchsets evaluate predictor.safetensors test.npz --report report.html"],
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, examples: list[str], **options: Any) -> None:
        epilog = "\n  ".join([f"{_FILES}\n\nexample:", *examples])
        super().__init__(
            epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        [examples[0] for examples in _EXAMPLES.values()],
        prog="torchsets",
        description="Prediction sets and abstention from a file of any classifier's outputs.",
    )
    parser.add_argument("--version", action="version", version=f"torchsets {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    fit, predict, evaluate = (
        commands.add_parser(name, help=text, description=text, examples=_EXAMPLES[name])
        for name, text in {
            "fit": "Calibrate a predictor on labelled rows that the model never trained on.",
            "predict": "Print each row's set as a line of JSON.",
            "evaluate": "Measure a predictor on new rows. Without labels, look for drift.",
        }.items()
    )
    fit.add_argument("heldout", metavar="HELDOUT", help="a file of outputs")
    fit.add_argument("-o", "--output", required=True, metavar="PREDICTOR", help="the file to write")
    fit.add_argument(
        "--alpha", type=float, metavar="A", help="the fraction of sets that may miss; by default 0.1"
    )
    fit.add_argument(
        "--classes", metavar="FILE", help="a name, or a path a/b/name, on each line, in label order"
    )
    fit.add_argument(
        "--config", metavar="FILE", help="a TOML file with the rule, selector and head; by default LAC"
    )
    fit.add_argument("--name", help="which of the config's [predictors.NAME] to fit")
    fit.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="replace a setting, as in rule.by=class",
    )
    for command in (predict, evaluate):
        command.add_argument("predictor", metavar="PREDICTOR", help="a file from `torchsets fit` or ts.save")
        command.add_argument("outputs", metavar="OUTPUTS", help="a file of outputs from the same model")
    for command in (fit, evaluate):
        command.add_argument(
            "--labels", metavar="FILE", help="the labels, where they are in a file of their own"
        )
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    evaluate.add_argument("--report", metavar="FILE.html", help="also write a page with intervals and plots")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `torchsets` with these arguments, by default the process's own. A mistake raises `SystemExit`."""
    options = vars(_parser().parse_args(arguments))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            getattr(_commands, options.pop("command"))(**options)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError) as error:
        _say(
            f"{error.filename}: {error.strerror}"
            if isinstance(error, OSError) and error.filename
            else str(error) or "out of memory"
        )
        sys.exit(1)


def _say(message: str) -> None:
    print("torchsets:", *message.split(), file=sys.stderr)
