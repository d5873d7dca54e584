"""The names of `liblaf.jarp.tree.prelude`."""

from leafwise.tree import Partial, PyTreeProxy, partial

__all__ = ["Partial", "PyTreeProxy", "partial"]
