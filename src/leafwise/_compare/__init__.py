"""Equality of trees, and their differences."""

from leafwise._compare._compare import diff, equal
from leafwise._compare._diff import Comparison, Difference, listing, mismatch
from leafwise._compare._equality import equal_parts, hash_parts, instance_eq, instance_hash
from leafwise._compare._leaf_diff import same_static

__all__ = [
    "Comparison",
    "Difference",
    "diff",
    "equal",
    "equal_parts",
    "hash_parts",
    "instance_eq",
    "instance_hash",
    "listing",
    "mismatch",
    "same_static",
]
