"""Other libraries' spellings of leafwise, for programs that were written against them."""

from leafwise.compat import jarp

__all__ = ["jarp"]
