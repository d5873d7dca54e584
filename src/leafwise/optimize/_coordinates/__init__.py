"""From the tree to the solver's vector, and back."""

from leafwise.optimize._coordinates._coordinates import MAX_DENSE, Coordinates
from leafwise.optimize._coordinates._embedding import Embedding, Template

__all__ = ["MAX_DENSE", "Coordinates", "Embedding", "Template"]
