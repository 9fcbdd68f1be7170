"""A summary as aligned text, and as HTML for a notebook."""

import html
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        rows = [self.header, *self.rows] if self.header else self.rows
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([self.title, *lines, *self.notes])

    def html(self) -> str:
        def element(tag: str, text: str) -> str:
            return f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>'

        def row(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(element(tag, cell) for cell in cells)}</tr>"

        head = f"<thead>{row('th', self.header)}</thead>" if self.header else ""
        body = "".join(row("td", cells) for cells in self.rows)
        notes = "".join(element("p", note) for note in self.notes)
        return f"{element('p', self.title)}<table>{head}<tbody>{body}</tbody></table>{notes}"


class Tabulated:
    """Prints, and shows in a notebook, as its `_table`."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
