"""jarp's enums."""

from collections.abc import Sequence
from typing import Any, TypeVar

from leafwise import tree

T = TypeVar("T")


class Enum(tree.Enum):
    """A [`leafwise.Enum`][leafwise.tree.Enum] whose `where` and `select` take any trees."""

    @classmethod
    def where(cls, condition: Any, x: T, y: T, *, axis: int | None = None) -> T:
        """Give `x` where `condition` holds, and `y` elsewhere. They may be any trees."""
        return tree.where(condition, x, y, axis=axis)

    @classmethod
    def select(
        cls, condlist: Any, choicelist: Sequence[T], default: T, *, axis: int | None = None
    ) -> T:
        """Give the first choice whose condition holds. The choices may be any trees."""
        return tree.select(condlist, choicelist, default, axis=axis)
