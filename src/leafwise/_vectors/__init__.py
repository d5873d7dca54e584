"""Trees as vectors."""

from leafwise._vectors._buffers import Buffer as Buffer
from leafwise._vectors._cuts import concatenate as concatenate
from leafwise._vectors._method import BoundMethod as BoundMethod
from leafwise._vectors._method import equal_by_owner as equal_by_owner
from leafwise._vectors._pack import Packed as Packed
from leafwise._vectors._pack import Packing as Packing
from leafwise._vectors._pack import pack as pack
from leafwise._vectors._pack import zero_untrainable as zero_untrainable
from leafwise._vectors._plan import Plan as Plan
from leafwise._vectors._plan import plan_for as plan_for
from leafwise._vectors._ravel import Structure as Structure
from leafwise._vectors._ravel import ravel as ravel
from leafwise._vectors._record import unpickle_aux as unpickle_aux
from leafwise._vectors._slots import ArraySlot as ArraySlot
from leafwise._vectors._slots import Flattened as Flattened
from leafwise._vectors._slots import array_slot as array_slot
from leafwise.domains import Chart as Chart
