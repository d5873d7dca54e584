"""Equality of trees, and their differences."""

from leafwise._compare._diff import Comparison as Comparison
from leafwise._compare._diff import Difference as Difference
from leafwise._compare._diff import diff as diff
from leafwise._compare._diff import equal as equal
from leafwise._compare._diff import listing as listing
from leafwise._compare._diff import mismatch as mismatch
from leafwise._compare._equality import equal_parts as equal_parts
from leafwise._compare._equality import hash_parts as hash_parts
from leafwise._compare._equality import instance_eq as instance_eq
from leafwise._compare._equality import instance_hash as instance_hash
from leafwise._compare._leaf_diff import same_static as same_static
from leafwise._compare._leaf_diff import static_detail as static_detail
