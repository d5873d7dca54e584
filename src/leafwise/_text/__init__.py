"""Print trees and tables."""

from leafwise._text._repr import brief as brief
from leafwise._text._repr import instance_repr as instance_repr
from leafwise._text._repr import pretty as pretty
from leafwise._text._repr import treescope_repr as treescope_repr
from leafwise._text._summary import counted as counted
from leafwise._text._summary import summary as summary
from leafwise._text._table import Table as Table
from leafwise._text._table import table as table
