"""The public names and signatures. `python -m tests.released.surface FILE` stores them."""

import enum
import importlib
import inspect
import json
import pathlib
import re
import sys

from tests.fixtures.named import MODULES, OPTIONAL

SUFFIXES = [*MODULES, ".tree.prelude", *OPTIONAL]
_PROTOCOLS = {"__call__", "__getitem__", "__iter__", "__len__"}


def _default(value):
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def signature(function):
    """Give each parameter as `[name, kind]`, or `[name, kind, default]`."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [_default(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def _members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("leafwise")]
    found = {}
    for name, value in (item for base in reversed(own) for item in vars(base).items()):
        if name[0] != "_" or name in _PROTOCOLS or name == "__init__":
            function = getattr(value, "__func__", value)
            found[name] = signature(function) if inspect.isfunction(function) else None
    if issubclass(cls, enum.Enum):
        found |= {f"{member.name}={member.value}": None for member in cls}
    return found


def surface(suffix):
    """Map each public name of a module to its signature, or to `None` if it has none."""
    module = importlib.import_module(f"leafwise{suffix}")
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = signature(value) if inspect.isfunction(value) else None
        if inspect.isclass(value):
            found |= {f"{name}.{member}": each for member, each in _members(value).items()}
    return found


def breaks(released, current):
    """List what a call that suits the `released` signature could trip over."""
    found = [
        f"{name} is new and required"
        for name, kind, *default in current
        if not (default or kind.startswith("VAR") or name in [p[0] for p in released])
    ]
    for position, (name, kind, *default) in enumerate(released):
        if kind.startswith("VAR"):
            if kind not in [p[1] for p in current]:
                found.append(f"*{name} is gone")
            continue
        match = [(n, p) for n, p in enumerate(current) if p[0] == name]
        if not match:
            found.append(f"{name} is gone")
            continue
        [(new_position, (_, new_kind, *new_default))] = match
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            found.append(f"{name} became {new_kind}")
        elif kind != "KEYWORD_ONLY" and new_position != position:
            found.append(f"{name} moved")
        if default and new_default != default:
            found.append(f"{name} has another default")
    return found


if __name__ == "__main__":
    modules = (
        f" {json.dumps(f'leafwise{suffix}')}: {{\n"
        + ",\n".join(
            f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in surface(suffix).items()
        )
        + "\n }"
        for suffix in SUFFIXES
    )
    pathlib.Path(sys.argv[1]).write_text("{\n" + ",\n".join(modules) + "\n}\n")
