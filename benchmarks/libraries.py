"""The same class of 7 data and 3 static fields, in each library."""

import contextlib
import dataclasses
import importlib.util
from typing import Any

import attrs
import equinox as eqx
import jax

jarp: Any = None
if importlib.util.find_spec("liblaf"):
    from liblaf import jarp

    # It registers bound methods unguarded, so it must come before leafwise.
    with contextlib.suppress(AttributeError):
        jarp.tree.define  # noqa: B018

# NNX uses private names of JAX, so it can't be imported with every new JAX.
nnx: Any = None
with contextlib.suppress(ImportError):
    nnx = importlib.import_module("flax.nnx")

import leafwise  # noqa: E402

OURS = "leafwise"
JARP = "liblaf.jarp"
NNX = "nnx.jit"

DATA = [f"d{n}" for n in range(7)]
STATIC = [f"s{n}" for n in range(3)]

_STATIC_FIELD = {
    OURS: leafwise.static,
    JARP: lambda: jarp.static(),
    "attrs": attrs.field,
    "register_dataclass": lambda: dataclasses.field(metadata={"static": True}),
    "Equinox": lambda: eqx.field(static=True),
}


def module(library: str) -> Any:
    """Give the module of one of the libraries that share attrs' style."""
    return {OURS: leafwise, JARP: jarp, "attrs": attrs}[library]


def node_class(library: str, *, frozen: bool = False, auto: bool = False) -> Any:
    """Define the class. With `auto`, two data fields and the statics are `auto()`."""
    body: dict[str, Any] = {name: _STATIC_FIELD[library]() for name in STATIC}
    if auto and library in (OURS, JARP):
        body = {name: module(library).auto() for name in DATA[-2:] + STATIC}
    body["__annotations__"] = dict.fromkeys(DATA + STATIC, object)
    body["__module__"] = __name__
    if library == "Equinox":
        return type(eqx.Module)("Node", (eqx.Module,), body)
    cls = type("Node", (), body)
    if library == "register_dataclass":
        return jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=frozen))
    return module(library).frozen(cls) if frozen else module(library).define(cls)
