"""Compile generated source so that tracebacks and `inspect` can show it."""

import itertools
import linecache
import types
from typing import Any

_serial = itertools.count()


def compile_source(source: str, label: str) -> types.CodeType:
    """Compile `source` as a module, under a file name of its own."""
    filename = f"<leafwise generated {next(_serial)} {label!a}>"
    code = compile(source, filename, "exec", dont_inherit=True)
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    return code


def with_globals(function: Any, namespace: dict[str, Any]) -> Any:
    """Copy a generated function, which has no closure, with other globals."""
    copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
