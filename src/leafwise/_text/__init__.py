"""Print trees and tables."""

from leafwise._text._repr import brief, instance_repr, pretty, treescope_repr
from leafwise._text._summary import summary
from leafwise._text._table import Table, table

__all__ = [
    "Table",
    "brief",
    "instance_repr",
    "pretty",
    "summary",
    "table",
    "treescope_repr",
]
