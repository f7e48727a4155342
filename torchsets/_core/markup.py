"""Text that is safe for a terminal or a spreadsheet, and tables as aligned text or as HTML."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

Table = Sequence[Mapping[str, str]]
"""A table is a list of rows, each with the same headings."""

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)'* *[=+\-@\t\r\n]")


def for_spreadsheet(text: str) -> str:
    """The text with an apostrophe in front if a spreadsheet would run it. A negative number needs none."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_spreadsheet(text: str) -> str:
    """The inverse of `for_spreadsheet`."""
    return text[1:] if text[:1] == "'" and _FORMULA.match(text, 1) else text


def printable(text: str) -> str:
    """The text with Python's escapes for all that can steer a terminal, end a line or reorder it."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def lines(texts: Iterable[str]) -> str:
    """Join the `texts` so that each takes one line, whatever characters it holds."""
    return "\n".join(map(printable, texts))


def figure(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "–" if value is None else str(value)


def as_text(table: Table) -> str:
    cells = [list(map(printable, row)) for row in (table[0], *(row.values() for row in table))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_html(*parts: Table | str) -> str:
    """Tables and paragraphs. A notebook is told not to take `$` for mathematics."""

    def row(tag: str, cells: Sequence[str]) -> str:
        own = (f'<{tag} style="text-align:left;white-space:pre-line">{escape(x)}</{tag}>' for x in cells)
        return f"<tr>{''.join(own)}</tr>"

    def one(part: Table | str) -> str:
        if isinstance(part, str):
            return f"<p>{escape(part)}</p>"
        body = "".join(row("td", list(cells.values())) for cells in part)
        return f"<table><thead>{row('th', list(part[0]))}</thead><tbody>{body}</tbody></table>"

    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(one, filter(None, parts)))}</div>'
