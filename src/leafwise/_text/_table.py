"""Tables, as plain text and as HTML."""

import html
from collections.abc import Collection, Sequence


class Table(str):
    """Text that a prompt shows as it is, without quotes, and a notebook as a table."""

    _html: str | None = None

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str | None:
        return self._html


def table(
    rows: Sequence[Sequence[str]], right: Collection[int] = (), footer: str = ""
) -> Table:
    """Align `rows`, of which the first is the header. `right` lists the numeric columns."""
    cells = [
        [cell if cell.isprintable() else repr(cell)[1:-1] for cell in row] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
    rule = "-" * (sum(widths) + 2 * len(widths) - 2)
    text = Table(
        "\n".join([lines[0], rule, *lines[1:], *([rule, footer] if footer else [])])
    )
    text._html = _as_html(cells, right, footer)
    return text


def _as_html(cells: Sequence[Sequence[str]], right: Collection[int], footer: str) -> str:
    def row(tag: str, texts: Sequence[str]) -> str:
        return "".join(
            f'<{tag} style="text-align: {"right" if index in right else "left"}; '
            f'white-space: pre">{html.escape(text)}</{tag}>'
            for index, text in enumerate(texts)
        )

    body = "".join(f"<tr>{row('td', texts)}</tr>" for texts in cells[1:])
    notes = "<br>".join(map(html.escape, footer.splitlines()))
    # The classes keep MathJax from reading dollar signs in users' names.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead><tr>{row('th', cells[0])}</tr></thead><tbody>{body}</tbody></table>"
        f"{f'<p>{notes}</p>' if notes else ''}</div>"
    )
