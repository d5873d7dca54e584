"""A figure on a grid of characters, on which the width of any text is known."""

import functools
import io
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon, Rectangle

INK = "#1f2430"

_POINTS = 9
# Matplotlib ships this font. Its glyphs are 0.602 em wide, and hinting adds a little.
_FAMILY = "DejaVu Sans Mono"
_COLUMN_INCHES = 0.62 * _POINTS / 72
_ROW_INCHES = 0.24


class _Picture(Figure):
    def _repr_png_(self) -> bytes:
        # A notebook shows a plain figure only once pyplot has been used.
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


class Canvas:
    """Draws in columns of one character from the left, and rows from the top."""

    def __init__(self, columns: float, rows: float) -> None:
        size = columns * _COLUMN_INCHES, rows * _ROW_INCHES
        self.figure: Figure = _Picture(size, dpi=120, facecolor="white")
        self.figure.set_layout_engine("none")
        self._axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, columns), ylim=(rows, 0))
        self._axes.set_axis_off()

    def text(self, x: float, y: float, text: str, color: str = INK, **options: Any) -> None:
        """Write one line that `fit` has prepared, literally."""
        if text:
            options |= {"color": color, "parse_math": False, "usetex": False}
            font = _font(options.pop("weight", "normal"))
            # On a common baseline, so that a row's texts line up.
            self._axes.text(x, y + 0.18, text, fontproperties=font, **options)

    def box(self, x: float, y: float, width: float, height: float, color: str) -> None:
        """Fill a rectangle whose left edge has its middle at `x, y`."""
        corner = x, y - height / 2
        self._axes.add_patch(Rectangle(corner, width, height, color=color, linewidth=0))

    def line(self, xs: Sequence[float], ys: Sequence[float], color: str) -> None:
        """Join points."""
        self._axes.add_line(Line2D(xs, ys, color=color, linewidth=1, linestyle="-"))

    def arrow(self, start: float, end: float, y: float, color: str) -> None:
        """Draw a horizontal arrow."""
        neck = end - 1 if end > start else end + 1
        self.line([start, neck], [y, y], color)
        head = [(end, y), (neck, y - 0.14), (neck, y + 0.14)]
        self._axes.add_patch(Polygon(head, color=color, linewidth=0))


def fit(text: str, width: int) -> str:
    """Escape what the font can't show in one column, and cut the middle of a long text."""
    shown = "".join(map(_glyphs, text))
    if len(shown) <= width:
        return shown
    tail = (width - 1) // 2
    return f"{shown[: width - 1 - tail]}…{shown[-tail:]}"


def _font(weight: str) -> FontProperties:
    return FontProperties(family=_FAMILY, style="normal", weight=weight, size=_POINTS)


@functools.lru_cache(maxsize=4096)
def _glyphs(character: str) -> str:
    fonts = [get_font(findfont(_font(weight))) for weight in ("normal", "bold")]
    if character.isprintable() and all(f.get_char_index(ord(character)) for f in fonts):
        return character
    return character.encode("unicode_escape").decode()
