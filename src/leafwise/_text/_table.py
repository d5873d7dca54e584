"""Plain-text tables."""

from collections.abc import Collection, Sequence


class Table(str):
    """Text that a notebook or a prompt shows as it is, without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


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
    return Table(
        "\n".join([lines[0], rule, *lines[1:], *([rule, footer] if footer else [])])
    )
