"""Progress bars, for someone who is watching."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm
from tqdm.std import tqdm as text_bar


def bar(items: Iterable[Any], name: str, shown: bool, **options: Any) -> Any:
    """A progress bar over `items`. It appears only if it is `shown`, and in a terminal or a notebook."""
    is_watched = tqdm.display is not text_bar.display or (sys.stderr is not None and sys.stderr.isatty())
    options["disable"] = not (shown and is_watched)
    return tqdm(items, name, leave=False, **options)
