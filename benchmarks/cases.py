"""The rows of the benchmark."""

import dataclasses
import enum
from collections.abc import Callable
from functools import partial

from benchmarks import calls, domains, fits, harness, rules, saving, steps
from benchmarks.fits import CONVERGED, LMFIT, SAMPLE, SCIPY
from benchmarks.libraries import JARP, NNX, OURS, jarp
from benchmarks.models import NETWORKS
from benchmarks.rules import INT32, STRING, TENTH
from benchmarks.steps import SCAN, TREE


class Table(enum.Enum):
    """The tables of the report, by their captions."""

    JOBS = "Whole jobs"
    CLASSICS = "Classic problems"
    MEMORY = "Large fits"
    GROWTH = "Ten times as many leaves"
    SMALL = "Small trees"
    CALLS = "Single calls"
    RULES = "What the rules cost"
    SAVING = "Checkpoints"


@dataclasses.dataclass(frozen=True)
class Case:
    """One job. Its title may hold `{size}`, and `smoke` is a size at which it is quick."""

    table: Table
    title: str
    workload: Callable[[str, int], harness.Job]
    peers: tuple[str, ...]
    size: int = 0
    smoke: int = 0
    tolerance: float = 1e-3
    reference: str | None = None
    """A contender that only checks the answer, where a peer would take too long."""
    rounds: int = 21
    """The most rounds of warm calls."""

    @property
    def name(self) -> str:
        return self.title.format(size=f"{self.size:,}")

    @property
    def label(self) -> str:
        return f"{self.table.value}: {self.name}"

    def shrunk(self) -> "Case":
        """Give the same job at its `smoke` size, with at most one round."""
        return dataclasses.replace(self, size=self.smoke, rounds=min(self.rounds, 1))

    def measure(self) -> dict[str, harness.Sample]:
        """Time leafwise and the peers, and check that their answers agree."""
        names = [OURS, *(peer for peer in self.peers if peer != JARP or jarp)]
        samples = self._measure(names, self.rounds)
        references = self._measure([self.reference] if self.reference else [], rounds=0)
        for name, sample in (samples | references).items():
            if name != OURS:
                harness.check(samples[OURS], sample, name, self.tolerance)
        return samples

    def _measure(self, names: list[str], rounds: int) -> dict[str, harness.Sample]:
        setups = {name: partial(self.workload, name, self.size) for name in names}
        return harness.measure(setups, rounds)


_RECIPES = {
    "value and gradient through `unravel`": (steps.gradient, "ravel_pytree"),
    "Adam step, whole state packed": (partial(steps.adam, recipe="whole"), TREE),
    "Adam step, parameters packed": (partial(steps.adam, recipe="parameters"), TREE),
}
_SCANNED = {
    "Adam step, layers stacked and scanned": (partial(steps.adam, recipe=SCAN), TREE)
}
_RESIDUAL = "residual network"
_CLASSES = (JARP, "register_dataclass", "Equinox")
_RAVELERS = ("ravel_pytree", JARP)

CASES = [
    *(
        Case(
            Table.JOBS,
            f"{title}: {network}, {{size}} leaves",
            partial(workload, network=network),
            (peer,),
            198,
            27,
        )
        for title, (workload, peer) in (_RECIPES | _SCANNED).items()
        for network in NETWORKS
    ),
    Case(Table.JOBS, "one small fit, with errors", fits.one_fit, (LMFIT, SCIPY)),
    Case(
        Table.JOBS,
        "one small fit of a fresh lambda",
        partial(fits.one_fit, fresh=True),
        (LMFIT,),
    ),
    Case(Table.JOBS, "one small fit, with JAX's cache on disk", fits.cached_fit, (LMFIT,)),
    Case(
        Table.JOBS,
        'one small fit with `jac="2-point"`',
        partial(fits.one_fit, jac="2-point"),
        (LMFIT,),
    ),
    Case(Table.JOBS, "a global fit of {size} data sets", fits.global_fit, (LMFIT,), 20, 2),
    Case(Table.JOBS, "{size} small fits", fits.many_fits, (SCIPY, LMFIT), 1000, 5),
    *(
        Case(
            Table.JOBS,
            "`minimize` of a float32 network, {size} units wide",
            fits.network_fit,
            peers,
            width,
            8,
            tolerance=0.02,
        )
        # These have 10,062 and 99,932 parameters.
        for width, peers in ((85, (SCIPY, CONVERGED)), (300, (SCIPY,)))
    ),
    *(
        Case(Table.CLASSICS, name, partial(fits.classic_fit, name=name), (SCIPY,), rounds=5)
        for name in fits.CLASSICS
    ),
    Case(
        Table.JOBS,
        "`tree.unstack` of {size} rows",
        steps.unstack,
        ("list(array)",),
        1000,
        5,
    ),
    Case(
        Table.JOBS,
        "a step in place over {size} objects",
        steps.step_in_place,
        (NNX,),
        10,
        2,
    ),
    Case(
        Table.MEMORY,
        "{size} small fits",
        partial(fits.many_fits, checked=100),
        (),
        100_000,
        120,
        reference=SAMPLE,
        rounds=0,
    ),
    Case(
        Table.MEMORY,
        "a sparse problem with {size} unknowns",
        fits.sparse_fit,
        (SCIPY,),
        10_000,
        25,
    ),
    *(
        Case(
            Table.GROWTH,
            f"{title}: {{size}} leaves",
            partial(workload, network=_RESIDUAL),
            (),
            size,
            size // 60,
            reference=SCAN,
        )
        # Packed parameters are cut and joined as the vector of the gradient is.
        for title, (workload, _) in list(_RECIPES.items())[:2]
        for size in (198, 1980)
    ),
    *(
        Case(
            Table.SMALL,
            f"{title}: {{size}} leaves",
            partial(workload, network=_RESIDUAL),
            (peer,),
            6,
            6,
        )
        for title, (workload, peer) in _RECIPES.items()
    ),
    *(
        Case(
            table,
            "`ravel` and `unravel` outside `jit`: {size} leaves",
            calls.ravel_and_unravel,
            _RAVELERS,
            size,
            6,
        )
        for table, size in ((Table.SMALL, 6), (Table.CALLS, 198))
    ),
    *(
        Case(
            Table.CALLS,
            f"round trip, {title}: {{size}} leaves",
            partial(calls.round_trip, **kind),
            peers,
            700,
            14,
        )
        for title, kind, peers in [
            ("mutable", {}, _CLASSES[:2]),
            ("frozen", {"frozen": True}, _CLASSES),
            ("`auto()` fields", {"auto": True}, _CLASSES[:2]),
        ]
    ),
    Case(Table.CALLS, "`jit` call: {size} leaves", calls.jit_call, _CLASSES, 700, 14),
    Case(Table.CALLS, "small `filter_jit` call", calls.filter_jit_call, (JARP, "Equinox")),
    *(
        Case(
            Table.CALLS,
            f"construction, {title}",
            partial(calls.construct, **kind),
            ("attrs",),
        )
        for title, kind in [
            ("mutable", {}),
            ("frozen", {"frozen": True}),
            ("mutable with `auto()` fields", {"auto": True}),
            ("frozen with `auto()` fields", {"frozen": True, "auto": True}),
        ]
    ),
    Case(Table.RULES, "a jitted identity on an enum member", rules.member_call, (INT32,)),
    *(
        Case(
            Table.RULES,
            f"`{jit}` with a static {title}",
            partial(rules.static_call, make=make, jit=jit),
            (STRING,),
            size,
            1,
        )
        for title, make, size in [
            ("object of {size} attributes", rules.Settings, 20),
            ("read-only table of {size} MB", rules.table, 100),
        ]
        for jit in rules.JITS
    ),
    *(
        Case(Table.RULES, title, workload, (TENTH,), size, 30)
        for title, workload, size in [
            ("`tree.stack` of {size} rows", rules.stack, 3000),
            ("`tree.update` of {size} places", rules.update, 3000),
            ("defining an enum of {size} members", rules.define_enum, 3000),
            ("a jitted call with {size} members", rules.many_members, 6000),
        ]
    ),
    *(
        Case(
            Table.RULES,
            f"gradient through an unconstrained `unravel`, {title}: {{size}} Gaussians",
            partial(domains.unconstrained_gradient, side=5, points=points),
            (domains.BY_HAND,),
            20,
            2,
        )
        for title, points in (("maps alone", 0), ("with 1,000 points", 1000))
    ),
    *(
        Case(
            Table.SAVING,
            f"{action} {title}",
            partial(saving.checkpoint, kind=kind, action=action, floats=floats),
            (kind,),
            count,
            2,
            rounds=5,
        )
        for title, count, floats in [
            ("{size} arrays of 10 MB", 100, 2_500_000),
            ("{size} arrays of 64 bytes", 10_000, 16),
        ]
        for kind in (saving.SAFETENSORS, saving.ORBAX)
        for action in ("save", "load")
    ),
]
