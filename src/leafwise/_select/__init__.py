"""Point at parts of a tree, and edit them."""

from leafwise._select._edit import apply, mask, replace, update
from leafwise._select._parameters import Selection, Setting, free_steps, settings_of
from leafwise._select._places import covering
from leafwise._select._selector import data_steps, find, prefix_places, select_groups

__all__ = [
    "Selection",
    "Setting",
    "apply",
    "covering",
    "data_steps",
    "find",
    "free_steps",
    "mask",
    "prefix_places",
    "replace",
    "select_groups",
    "settings_of",
    "update",
]
