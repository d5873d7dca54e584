"""Trees as vectors."""

from leafwise._vectors._buffers import Buffer
from leafwise._vectors._cuts import concatenate
from leafwise._vectors._method import BoundMethod, equal_by_owner
from leafwise._vectors._pack import Packed, Packing, pack, zero_untrainable
from leafwise._vectors._plan import Plan, plan_for
from leafwise._vectors._ravel import Structure, ravel
from leafwise._vectors._record import unpickle_aux
from leafwise._vectors._slots import ArraySlot, Flattened, array_slot
from leafwise.domains._chart import Chart

__all__ = [
    "ArraySlot",
    "BoundMethod",
    "Buffer",
    "Chart",
    "Flattened",
    "Packed",
    "Packing",
    "Plan",
    "Structure",
    "array_slot",
    "concatenate",
    "equal_by_owner",
    "pack",
    "plan_for",
    "ravel",
    "unpickle_aux",
    "zero_untrainable",
]
