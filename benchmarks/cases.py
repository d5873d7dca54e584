"""The rows of the benchmark, and their targets."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

from benchmarks import workloads
from benchmarks.harness import Setup
from benchmarks.libraries import JARP, OURS, jarp

SIZES = (10, 100, 1000, 10_000)
NODE_SIZES = (14, 98, 700, 10_003)  # Seven leaves per node: 700 are 100 nodes.
COMPILED_SIZES = (10, 30, 100, 300, 1000)


@dataclasses.dataclass(frozen=True)
class Target:
    """An upper limit on our time at one size, over a peer's."""

    peer: str
    limit: float
    size: int = 0
    call: Literal["first", "warm"] = "warm"


@dataclasses.dataclass(frozen=True)
class Case:
    """One kind of work. A size of 0 stands for work that has no size."""

    title: str
    group: str
    workload: Callable[..., Any]
    peers: tuple[str, ...]
    sizes: tuple[int, ...] = (0,)
    targets: tuple[Target, ...] = ()

    def setups(self) -> dict[str, Setup]:
        names = [name for name in (OURS, *self.peers) if name != JARP or jarp]
        return {name: functools.partial(self.workload, name) for name in names}


def _with(workload: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return functools.partial(workload, **options)


_DATACLASS = "register_dataclass"
_RAVELERS = (JARP, "ravel_pytree")

CASES = [
    Case(
        "round trip, mutable",
        "core",
        workloads.round_trip,
        (JARP, _DATACLASS, "dict", "tuple"),
        NODE_SIZES,
        (Target(JARP, 1.15, 700), Target(_DATACLASS, 0.5, 700), Target("dict", 1.0, 700)),
    ),
    Case(
        "round trip, frozen",
        "core",
        _with(workloads.round_trip, frozen=True),
        (JARP, _DATACLASS, "flax.struct", "Equinox", "dict"),
        NODE_SIZES,
        (Target(JARP, 0.7, 700), Target("Equinox", 0.4, 700), Target("dict", 1.0, 700)),
    ),
    Case(
        "round trip, auto fields",
        "core",
        _with(workloads.round_trip, auto=True),
        (JARP,),
        (700,),
        (Target(JARP, 1.5, 700),),
    ),
    Case(
        "round trip, tuple, float and bool statics",
        "core",
        _with(workloads.round_trip, statics=((2, 3), 0.5, True)),
        (JARP,),
        (700,),
        (Target(JARP, 1.5, 700),),
    ),
    Case(
        "round trip, such statics that differ in every node",
        "core",
        _with(workloads.round_trip, vary=True),
        (JARP,),
        (700,),
        (Target(JARP, 1.5, 700),),
    ),
    Case(
        "enum through a jitted identity",
        "core",
        workloads.enum_call,
        ("bare array", "resolve=False"),
        targets=(Target("bare array", 2.0),),
    ),
    Case(
        "jit call",
        "calls",
        workloads.jit_call,
        (JARP, _DATACLASS, "flax.struct", "Equinox", "tuple"),
        NODE_SIZES,
        (Target(_DATACLASS, 1.1, 700),),
    ),
    Case(
        "small filter_jit call",
        "calls",
        workloads.filter_jit_call,
        (JARP, "Equinox", "jax.jit"),
        targets=(Target(JARP, 1.0), Target("Equinox", 0.4)),
    ),
    Case(
        "eager tree.where",
        "where",
        workloads.where,
        (JARP,),
        SIZES,
        (Target(JARP, 0.7, 1000),),
    ),
    Case(
        "ravel",
        "ravel",
        workloads.ravel,
        _RAVELERS,
        SIZES[:3],
        (Target(JARP, 0.6, 1000), Target("ravel_pytree", 0.1, 1000)),
    ),
    Case(
        "unravel",
        "ravel",
        workloads.unravel,
        _RAVELERS,
        SIZES[:3],
        (Target(JARP, 1.0, 1000),),
    ),
    Case(
        "ravel and unravel",
        "scale",
        workloads.ravel_and_unravel,
        _RAVELERS,
        SIZES,
        (Target("ravel_pytree", 0.15, 1000, "first"),),
    ),
    Case(
        "ravel of one large leaf",
        "large",
        workloads.large_leaf,
        ("ravel_pytree",),
        (100_000_000,),
    ),
    Case(
        "unravel of one large leaf",
        "large",
        workloads.large_vector,
        ("ravel_pytree",),
        (100_000_000,),
    ),
    Case(
        "value and gradient of Problem",
        "optimize",
        workloads.value_and_gradient,
        ("ravel_pytree",),
        SIZES[:3],
        (Target("ravel_pytree", 0.4, 1000, "first"), Target("ravel_pytree", 1.0, 1000)),
    ),
    Case(
        "packed step",
        "pack",
        workloads.step,
        ("the tree",),
        COMPILED_SIZES,
        (Target("the tree", 0.2, 1000),),
    ),
    Case("diff, summary, mask and update", "walks", workloads.walks, (), (10_000, 100_000)),
    Case(
        "constructing, mutable",
        "classes",
        workloads.construct,
        ("attrs", JARP),
        targets=(Target("attrs", 1.2),),
    ),
    Case(
        "constructing, frozen",
        "classes",
        _with(workloads.construct, frozen=True),
        ("attrs", JARP),
        targets=(Target("attrs", 1.2),),
    ),
    Case(
        "constructing, mutable with auto fields",
        "classes",
        _with(workloads.construct, auto=True),
        ("attrs", JARP),
        targets=(Target("attrs", 1.2),),
    ),
    Case(
        "defining a class",
        "classes",
        workloads.define,
        ("attrs", JARP),
        targets=(Target("attrs", 2.0),),
    ),
    Case(
        "import",
        "import",
        workloads.start_python,
        ("import jax, attrs",),
        targets=(Target("import jax, attrs", 1.1),),
    ),
]

GROUPS = [*dict.fromkeys(case.group for case in CASES), "memory"]
