"""All that leafwise knows about torch beyond its public API.

Nothing here imports Dynamo, which takes seconds.
"""

import contextlib
import copyreg
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch._subclasses.fake_tensor
import torch._weights_only_unpickler
import torch.fx._pytree
import torch.utils._pytree as pytree
import wrapt

from leafwise._core.support import warn

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

GetAttrKey: Any = pytree.GetAttrKey
MappingKey: Any = pytree.MappingKey
SequenceKey: Any = pytree.SequenceKey

NODES: dict[Any, Any] = pytree.SUPPORTED_NODES
"""By class: its `flatten_fn`, `unflatten_fn` and `flatten_with_keys_fn`."""

_BUILDER = "torch._dynamo.variables.builder"
_STAND_IN = "_torchdynamo_inline"
_CONSTANT = "_dynamo_marked_constant"


@contextlib.contextmanager
def pytree_node(cls: type, flatten: Any, unflatten: Any, **options: Any) -> Iterator[None]:
    """Keep `cls` in torch's pytree registries for the length of the block."""
    fx_tables = (
        torch.fx._pytree.SUPPORTED_NODES,
        torch.fx._pytree.SUPPORTED_NODES_EXACT_MATCH,
    )
    fresh_tables = [table for table in fx_tables if cls not in table]
    in_optree = False
    try:
        with _without_enum_warning():
            pytree.register_pytree_node(cls, flatten, unflatten, **options)
        in_optree = True
        pytree.treespec_loads.cache_clear()
        yield
    finally:
        with pytree._NODE_REGISTRY_LOCK:
            _drop_python_node(cls)
            if in_optree:
                _drop_optree_node(cls)
            for table in fresh_tables:
                table.pop(cls, None)


def _drop_python_node(cls: type) -> None:
    # `_deregister_pytree_node` would also drop the name of another class that shares it.
    NODES.pop(cls, None)
    saved = pytree.SUPPORTED_SERIALIZED_TYPES.pop(cls, None)
    if saved and class_named(name := saved.serialized_type_name) is cls:
        del pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name]
        for other in pytree.SUPPORTED_SERIALIZED_TYPES.values():
            if other.serialized_type_name == name:
                pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name] = other.typ
    pytree.treespec_loads.cache_clear()


def _drop_optree_node(cls: type) -> None:
    # torch queues its classes for optree, and hands them over when Dynamo is imported.
    queue = pytree._cxx_pytree_pending_imports
    queue[:] = [entry for entry in queue if entry[0][0] is not cls]
    if pytree._cxx_pytree_imported:
        with contextlib.suppress(ValueError):  # torch passes over some classes.
            sys.modules["optree"].unregister_pytree_node(cls, namespace="torch")


@contextlib.contextmanager
def _without_enum_warning() -> Iterator[None]:
    """Hide the advice against `register_constant`, which torch logs for any enum."""

    def keep(record: logging.LogRecord) -> bool:
        return "is an Enum subclass" not in str(record.msg)

    pytree.log.addFilter(keep)
    try:
        yield
    finally:
        pytree.log.removeFilter(keep)


def class_named(name: str) -> Any:
    """Give the class that a saved program means by `name`, or `None`."""
    return pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)


def saving_of(cls: type) -> Any:
    """Give the `serialized_type_name` and the two context codecs of a registered class."""
    return pytree.SUPPORTED_SERIALIZED_TYPES[cls]


@contextlib.contextmanager
def safe_global(function: Callable[..., Any]) -> Iterator[None]:
    """Let torch's restricted unpickler call `function` for the length of the block."""
    known = function in torch.serialization.get_safe_globals()
    torch.serialization.add_safe_globals([function])
    try:
        yield
    finally:
        if not known:
            torch._weights_only_unpickler._remove_safe_globals([function])


def is_saving_program() -> bool:
    """Tell whether `torch.export.save` is pickling: only then has `FakeTensor` a reducer."""
    return torch._subclasses.fake_tensor.FakeTensor in copyreg.dispatch_table


def is_transforming() -> bool:
    """Tell whether the caller runs under `torch.export`, `compile` or `func`."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def is_readable(value: Any) -> bool:
    """Tell whether `value` is a tensor whose contents are known, outside any transform."""
    return (
        not is_transforming()
        and type(value) is torch.Tensor
        and not value.is_meta
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def untraced(function: FunctionT) -> FunctionT:
    """Make Dynamo run `function` while it compiles, and take the result as a constant.

    This is `torch.compiler.assume_constant_result`, which would import Dynamo.
    """
    vars(function)[_CONSTANT] = True
    return function


@contextlib.contextmanager
def traced_as(function: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Make Dynamo trace `stand_in` for `function`. Other callers notice nothing."""
    setattr(function, _STAND_IN, stand_in)
    try:
        yield
    finally:
        delattr(function, _STAND_IN)


def keep_with_compiled_code(value: Any) -> None:
    """In an `untraced` function, keep `value` alive as long as the code being compiled."""
    translator = sys.modules["torch._dynamo"].symbolic_convert.InstructionTranslator
    output = translator.current_tx().output
    # Dynamo holds these callbacks until it drops the code, or gives up compiling it.
    output.cleanups.append(lambda: value)
    # Strict export drops them early, and reads the guards afterwards.
    vars(output.guards).setdefault("leafwise_kept", []).append(value)


def _nothing_to_patch(missing: str, effect: str) -> None:
    warn(
        f"torch {torch.__version__} lacks {missing}, which leafwise.torch relies on. "
        f"{effect} Upgrade leafwise, or use torch 2.13."
    )


def _check_marks(dynamo: Any) -> None:
    """Ask Dynamo whether it still reads the attributes that `untraced` and `traced_as` set."""
    if not hasattr(dynamo.assume_constant_result(lambda: None), _CONSTANT):
        _nothing_to_patch(_CONSTANT, "Compiled code can't flatten a class with statics.")

    def stand_in() -> None: ...
    def function() -> None: ...

    unwrap = getattr(dynamo.utils, "unwrap_if_wrapper", lambda function: function)
    with traced_as(function, stand_in):
        if unwrap(function) is not stand_in:
            _nothing_to_patch(
                _STAND_IN, "Compiled code can't construct some attrs classes."
            )


_enum_rules: dict[type, Callable[[Any, Any], Any]] = {}


@contextlib.contextmanager
def guarded_by_contents(cls: type, is_member: Callable[[Any], bool]) -> Iterator[None]:
    """Make Dynamo treat the instances of an enum that are no members as ordinary objects.

    It guards on the identity of any enum, and so would compile again for each batch.
    """

    def wrap(builder: Any, value: Any) -> Any:
        dynamo = sys.modules["torch._dynamo"]
        guard = dynamo.guards.GuardBuilder
        if is_member(value):
            builder.install_guards(guard.ID_MATCH)
            return dynamo.variables.UserDefinedObjectVariable(value, source=builder.source)
        name = dynamo.source.AttrSource(builder.source, "_name_")
        dynamo.guards.install_guard(name.make_guard(guard.EQUALS_MATCH))
        builder.install_guards(guard.TYPE_MATCH)
        return _varying_object()(value, source=builder.source)

    _enum_rules[cls] = wrap
    try:
        _add_enum_rules()
        yield
    finally:
        del _enum_rules[cls]
        for table in _dispatch_tables():
            table.pop(cls, None)


@functools.cache
def _varying_object() -> Any:
    def as_python_constant(self: Any) -> Any:
        raise sys.modules[
            "torch._dynamo"
        ].variables.base.AsPythonConstantNotImplementedError(self)

    base = sys.modules["torch._dynamo"].variables.UserDefinedObjectVariable
    return type(base)("EnumBatch", (base,), {"as_python_constant": as_python_constant})


def _dispatch_tables() -> list[dict[Any, Any]]:
    builder = getattr(sys.modules.get(_BUILDER), "VariableBuilder", None)
    make = getattr(builder, "_type_dispatch_impl", None)
    return [make(trace_numpy) for trace_numpy in (False, True)] if make else []


def _add_enum_rules() -> None:
    if not _enum_rules or "torch._dynamo" not in sys.modules:
        return
    tables = _dispatch_tables()
    if not tables:
        _nothing_to_patch(
            "VariableBuilder._type_dispatch_impl",
            "torch.compile will compile again for each batch of a leafwise.Enum.",
        )
    for table in tables:
        table.update(_enum_rules)


def _patch_dynamo(dynamo: Any) -> None:
    _check_marks(dynamo)
    _add_enum_rules()


wrapt.register_post_import_hook(_patch_dynamo, "torch._dynamo")


class Traced(NamedTuple):
    """What Dynamo has for a value. `is_input` is false if the traced code made it."""

    variable: Any
    is_input: bool

    def notes(self) -> dict[str, Any]:
        """Give a dict that lives as long as the trace."""
        return vars(self.variable).setdefault("leafwise_notes", {})

    def real(self) -> Any:
        """Give the object behind an input, without a guard on its identity."""
        return self.variable.value


_shown: list[Traced] = []  # One list serves, as Dynamo compiles under one lock.


def show(first: Any, second: Any) -> None:
    """In traced code, hand two values to the `untraced` function that is called next."""
    torch._dynamo.comptime.comptime(_take_arguments)


def taken() -> tuple[Traced, Traced]:
    """Give the arguments of the latest `show`."""
    return _shown.pop(0), _shown.pop()


def _take_arguments(context: Any) -> None:
    found = [context.get_local(name) for name in ("first", "second")]
    variables = [
        v._i_will_not_complain_if_bc_breaks_VariableTracker().realize() for v in found
    ]
    _shown[:] = [Traced(variable, variable.source is not None) for variable in variables]


def specialized(number: Any) -> Any:
    """Give the value of a number that Dynamo may have made symbolic, and guard on it."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)
