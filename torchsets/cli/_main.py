"""The command line: which function a command runs, and how a mistake is reported."""

import importlib
import io
import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, TextIO

from torchsets._core import markup
from torchsets.cli._messages import with_options
from torchsets.cli._options import parser

_MODULES = {"monitor": "evaluate", "plan": "evaluate"}
"""A command is the function of its name, in the module of its name unless this says otherwise."""


class _Stream:
    """Standard output or error for a command that must reach its exit status, whether or not anyone reads.

    The first failure to write is kept in `error`. All text goes through `escape`.
    """

    def __init__(self, stream: TextIO | None, escape: Callable[[str], str]) -> None:
        self._stream, self._escape = stream or io.StringIO(), escape
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(self._escape(text).encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            self.error = self.error or error
            _discard(self._stream)
        return len(text)


def parse(arguments: Sequence[str] | None = None) -> Namespace:
    """The options. This needs no torch, so `--help` and a mistyped option are answered at once."""
    with redirect_stderr(_Stream(sys.stderr, lambda text: markup.printable(text.rstrip("\n")) + "\n")):
        return parser().parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `torchsets` with these arguments, by default the process's own. A mistake raises `SystemExit`."""
    options = parse(arguments)
    module = importlib.import_module(f"torchsets.cli._{_MODULES.get(options.command, options.command)}")
    command = getattr(module, options.command)
    # A progress bar needs its control characters.
    with redirect_stderr(_Stream(sys.stderr, str)), warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        try:
            if options.command == "predict" and sys.stdout is not None:
                command(options)  # It writes data, and stops when nobody reads on.
                sys.stdout.flush()
            else:
                with redirect_stdout(_Stream(sys.stdout, lambda text: markup.lines(text.split("\n")))) as out:
                    command(options)
                if out.error:
                    raise out.error
        except BrokenPipeError:
            _discard(sys.stdout)
        except KeyboardInterrupt:
            sys.exit(130)
        except (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError) as error:
            _say(
                markup.printable(f"{error.filename}: {error.strerror}")
                if isinstance(error, OSError) and error.filename
                else str(error) or "out of memory"
            )
            sys.exit(1)


def _discard(stream: TextIO) -> None:
    """Python flushes once more on its way out, and a failure there would change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _say(message: str) -> None:
    line = with_options(re.sub(r"[ \n]+", " ", message.strip(" \n")))
    print("torchsets:", markup.printable(line), file=sys.stderr)
