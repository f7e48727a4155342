"""One HTML page that shows what a classifier promised and what it did. It needs matplotlib and Jinja2."""

from torchsets.report._page import write

__all__ = ["write"]
