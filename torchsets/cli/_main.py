"""The command line: which function a command runs, and how a mistake is reported."""

import os
import sys
import warnings
from collections.abc import Sequence

from torchsets.cli._evaluate import evaluate
from torchsets.cli._fit import collect, fit
from torchsets.cli._monitor import monitor
from torchsets.cli._options import parser
from torchsets.cli._plan import plan
from torchsets.cli._predict import predict

_COMMANDS = {
    "fit": fit,
    "collect": collect,
    "predict": predict,
    "evaluate": evaluate,
    "monitor": monitor,
    "plan": plan,
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `torchsets` with these arguments, by default the process's own. A mistake raises `SystemExit`."""
    options = parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            _COMMANDS[options.command](options)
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
