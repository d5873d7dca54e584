"""Tables, as plain text and as HTML."""

import html
from collections.abc import Collection, Sequence

Cells = Sequence[Sequence[str]]


class Table(str):
    """Text that a prompt shows as it is, without quotes, and a notebook as a table."""

    _html: str | None = None

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str | None:
        return self._html


def table(rows: Cells, right: Collection[int] = (), footer: str = "") -> Table:
    """Align `rows`, of which the first is the header. `right` lists the numeric columns."""
    cells = [[x if x.isprintable() else repr(x)[1:-1] for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{'>' if n in right else '<'}{width}" for n, width in enumerate(widths)]
    header, *body = ["  ".join(map(format, row, formats)).rstrip() for row in cells]
    rule = "-" * (sum(widths) + 2 * len(widths) - 2)
    text = Table("\n".join([header, rule, *body, *([rule, footer] if footer else [])]))
    text._html = _as_html(cells, right, footer)
    return text


def _as_html(cells: Cells, right: Collection[int], footer: str) -> str:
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
