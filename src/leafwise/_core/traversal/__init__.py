"""Walk, flatten and partition any tree."""

from leafwise._core.traversal._flatten import Form, flatten, flatten_with_paths
from leafwise._core.traversal._partition import (
    AuxData,
    combine,
    combine_leaves,
    entries_of,
    merge,
    partition,
    partition_leaves,
)
from leafwise._core.traversal._paths import (
    Part,
    Path,
    Steps,
    Visit,
    Wrapper,
    parts_of,
    refuse_endless,
    steps_of,
    suggestion,
    walk,
)

__all__ = [
    "AuxData",
    "Form",
    "Part",
    "Path",
    "Steps",
    "Visit",
    "Wrapper",
    "combine",
    "combine_leaves",
    "entries_of",
    "flatten",
    "flatten_with_paths",
    "merge",
    "partition",
    "partition_leaves",
    "parts_of",
    "refuse_endless",
    "steps_of",
    "suggestion",
    "walk",
]
