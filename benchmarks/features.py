"""Check each cell of the README's comparison: `python -m benchmarks.features`."""

import dataclasses
import enum
import io
import tempfile
import types
from collections.abc import Callable
from typing import Any

import equinox as eqx
import flax.linen
import flax.serialization
import flax.struct
import jax
import jax.numpy as jnp

from benchmarks.libraries import JARP, OURS, jarp, module

EQUINOX, FLAX = "Equinox", "flax.struct"
LIBRARIES = OURS, EQUINOX, FLAX, JARP


def state(library: str, static: Any) -> Any:
    """Give an instance with the array `x` and the static field `s`, mutable if it can be."""
    return _CLASSES[library](jnp.ones(()), static)


def _class(library: str) -> Any:
    body = {"__annotations__": {"x": object, "s": object}}
    if library == EQUINOX:
        return type(eqx.Module)("S", (eqx.Module,), body | {"s": eqx.field(static=True)})
    if library == FLAX:
        body |= {"s": flax.struct.field(pytree_node=False)}
        return flax.struct.dataclass(type("S", (), body))
    return module(library).define(type("S", (), body | {"s": module(library).static()}))


_CLASSES = {library: _class(library) for library in LIBRARIES}


def _namespace(library: str) -> Any:
    return {EQUINOX: eqx, FLAX: flax.struct}.get(library) or module(library)


def notices_a_change(library: str) -> bool:
    class Settings:
        dt = 1.0

    scale, value = jax.jit(lambda s: s.x * s.s.dt), state(library, Settings())
    scale(value)
    value.s.dt = 2.0
    return scale(value) == 2


def tells_types_apart(library: str) -> bool:
    static = jax.jit(lambda s: jnp.asarray(s.s))
    return static(state(library, 2)).dtype != static(state(library, 2.0)).dtype


def is_mutable(library: str) -> bool:
    try:
        state(library, None).x = 2.0
    except (dataclasses.FrozenInstanceError, AttributeError):
        return False
    return True


def keeps_or_refuses_assignments(library: str) -> bool:
    def step(value: Any) -> None:
        value.x += 1

    value = state(library, None)
    try:
        getattr(_namespace(library), "filter_jit", jax.jit)(step)(value)
    except (AttributeError, TypeError, ValueError):
        return True
    return value.x == 2


def carries_enums(library: str) -> bool:
    if library == EQUINOX:
        body = {"A": "a", "B": "b", "__module__": __name__}
        phases = type(eqx.Enumeration)("Phase", (eqx.Enumeration,), body)
    else:
        base = getattr(_namespace(library), "Enum", enum.Enum)
        phases = types.new_class(
            "Phase", (base,), {}, lambda body: body.update({"A": 0, "B": 1})
        )
    try:
        end = jax.lax.while_loop(lambda p: p == phases.A, lambda _: phases.B, phases.A)
    except TypeError:
        return False
    return bool(end == phases.B)


def checks_saved_statics(library: str) -> bool:
    from leafwise import checkpoint  # Only now: it starts threads.

    saved, like = state(library, 1.0), state(library, 1000.0)
    if library == EQUINOX:
        file = io.BytesIO()
        eqx.tree_serialise_leaves(file, saved)
        return eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), like).s == 1
    if library == FLAX:
        return (
            flax.serialization.from_bytes(like, flax.serialization.to_bytes(saved)).s == 1
        )
    if library == JARP:
        return has("save", "load", "checkpoint")(library)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(f"{folder}/s.safetensors", saved)
        return checkpoint.load(f"{folder}/s.safetensors", like, statics="saved").s == 1


def has(*names: str) -> Callable[[str], bool]:
    """Test whether a library offers one of these names."""

    def probe(library: str) -> bool:
        import leafwise.optimize
        import leafwise.warp  # noqa: F401

        root = flax if library == FLAX else _namespace(library)
        return any(hasattr(root, name) for name in names)

    return probe


ROWS = {
    "`jit` notices a change inside a static object": notices_a_change,
    "`jit` tells the statics `2` and `2.0` apart": tells_types_apart,
    "Mutable classes": is_mutable,
    "An assignment in a compiled step is never lost": keeps_or_refuses_assignments,
    "Enums pass through `while_loop`": carries_enums,
    "Saved files hold static values": checks_saved_statics,
    "Fits with errors": has("optimize"),
    "Warp kernels": has("warp"),
    "Filtered Jacobians and Hessians": has("filter_jacfwd", "filter_hessian"),
    "Neural network layers": has("nn", "linen"),
}


def table() -> str:
    rows = [["", OURS, EQUINOX, f"`{FLAX}`", f"`{JARP}`"], ["---"] * 5]
    for title, probe in ROWS.items():
        rows.append([title, *("yes" if probe(each) else "no" for each in LIBRARIES)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    if not jarp:
        raise SystemExit("liblaf-jarp needs Python 3.12.")
    print(table())
