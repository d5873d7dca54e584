"""All that leafwise knows about torch beyond its public API.

Nothing here imports Dynamo, torch's bytecode tracer, since that takes seconds. A function that
changes torch takes an `ExitStack`, and adds to it the steps that undo the change.
"""

import contextlib
import copyreg
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch._subclasses.fake_tensor
import torch.fx._pytree
import torch.utils._pytree as pytree
import wrapt

from leafwise._classes import UNKNOWN
from leafwise._core.fields import pinned_roles
from leafwise._core.leaves import Role
from leafwise._core.support import warn

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

GetAttrKey: Any = pytree.GetAttrKey
MappingKey: Any = pytree.MappingKey
SequenceKey: Any = pytree.SequenceKey

NODES: dict[Any, Any] = pytree.SUPPORTED_NODES
"""By class: its `flatten_fn`, `unflatten_fn` and `flatten_with_keys_fn`."""

_STAND_IN = "_torchdynamo_inline"


def add_node(
    undo: contextlib.ExitStack, cls: type, *callbacks: Any, **options: Any
) -> None:
    """Put `cls` in torch's pytree registries."""
    fx = torch.fx._pytree  # Export adds each class that it meets to these tables.
    for table in (fx.SUPPORTED_NODES, fx.SUPPORTED_NODES_EXACT_MATCH):
        if cls not in table:
            undo.callback(table.pop, cls, None)
    undo.callback(_drop_python_node, cls)
    pytree.log.addFilter(_is_not_about_enums)
    try:
        pytree.register_pytree_node(cls, *callbacks, **options)
    finally:
        pytree.log.removeFilter(_is_not_about_enums)
    undo.callback(_drop_optree_node, cls)
    pytree.treespec_loads.cache_clear()


def _is_not_about_enums(record: Any) -> bool:
    """Hide the advice against `register_constant`, which torch logs for any enum."""
    return "is an Enum subclass" not in str(record.msg)


def _drop_python_node(cls: type) -> None:
    # `_deregister_pytree_node` would also drop the name of another class that shares it.
    with pytree._NODE_REGISTRY_LOCK:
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
    with pytree._NODE_REGISTRY_LOCK:
        queue = pytree._cxx_pytree_pending_imports
        queue[:] = [entry for entry in queue if entry[0][0] is not cls]
    if pytree._cxx_pytree_imported:
        with contextlib.suppress(ValueError):  # torch passes over some classes.
            sys.modules["optree"].unregister_pytree_node(cls, namespace="torch")


def class_named(name: str) -> Any:
    """Give the class that a saved program means by `name`, or `None`."""
    return pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)


def saving_of(cls: type) -> Any:
    """Give the `serialized_type_name` and the two context codecs of a registered class."""
    return pytree.SUPPORTED_SERIALIZED_TYPES[cls]


def add_safe_global(undo: contextlib.ExitStack, function: Callable[..., Any]) -> None:
    """Let torch's restricted unpickler call `function`."""
    if function not in torch.serialization.get_safe_globals():
        undo.enter_context(torch.serialization.safe_globals([function]))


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
    """Make Dynamo run `function` while it compiles, and take the result as a constant."""
    wrapt.register_post_import_hook(
        lambda dynamo: dynamo.assume_constant_result(function), "torch._dynamo"
    )
    return function


def trace_as(
    undo: contextlib.ExitStack, function: Any, stand_in: Callable[..., Any]
) -> None:
    """Make Dynamo trace `stand_in` for `function`. Other callers notice nothing."""
    setattr(function, _STAND_IN, stand_in)
    undo.callback(delattr, function, _STAND_IN)


def after_code(callback: Callable[[], None]) -> None:
    """In an `untraced` function, call `callback` once the code being compiled is dropped."""

    def token() -> None: ...

    weakref.finalize(token, callback).atexit = False
    output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    # Dynamo holds these functions until it drops the code, or gives up compiling it.
    output.cleanups.append(token)  # type: ignore[arg-type]
    # Strict export drops them early, and reads the guards afterwards.
    vars(output.guards).setdefault("leafwise_kept", []).append(token)


def _warn_of_missing(part: str, effect: str) -> None:
    warn(
        f"torch {torch.__version__} lacks {part}, which leafwise.torch relies on. "
        f"{effect} Upgrade leafwise, or use torch 2.13."
    )


def _check_stand_ins(dynamo: Any) -> None:
    """Ask Dynamo whether it still reads the attribute that `trace_as` sets."""

    def function() -> None: ...

    setattr(function, _STAND_IN, lambda: None)
    unwrap = getattr(dynamo.utils, "unwrap_if_wrapper", None)
    if unwrap is None or unwrap(function) is function:
        _warn_of_missing(_STAND_IN, "Compiled code can't construct some attrs classes.")


wrapt.register_post_import_hook(_check_stand_ins, "torch._dynamo")

_enums: set[type] = set()


def guard_by_contents(undo: contextlib.ExitStack, cls: type) -> None:
    """Make Dynamo treat the instances of an enum that are no members as ordinary objects.

    It guards on the identity of any enum, and so would compile again for each batch.
    """

    def patch(dynamo: Any) -> None:
        if cls not in _enums:  # It was unregistered before Dynamo was imported.
            return
        builder = dynamo.variables.builder.VariableBuilder
        if not hasattr(builder, "_type_dispatch_impl"):
            effect = f"torch.compile will compile again for each batch of {cls.__name__}."
            _warn_of_missing("VariableBuilder._type_dispatch_impl", effect)
            return
        for trace_numpy in (False, True):
            table = builder._type_dispatch_impl(trace_numpy)
            table[cls] = _enum_variable
            undo.callback(table.pop, cls, None)

    _enums.add(cls)
    undo.callback(_enums.remove, cls)
    wrapt.register_post_import_hook(patch, "torch._dynamo")


def _enum_variable(builder: Any, value: Any) -> Any:
    """Give what Dynamo is to trace for an enum among the inputs, and install its guards."""
    dynamo, guard = torch._dynamo, torch._dynamo.guards.GuardBuilder
    if value._name_ != UNKNOWN:
        builder.install_guards(guard.ID_MATCH)
        return dynamo.variables.UserDefinedObjectVariable(value, source=builder.source)
    name = dynamo.source.AttrSource(builder.source, "_name_")
    dynamo.guards.install_guard(name.make_guard(guard.EQUALS_MATCH))
    builder.install_guards(guard.TYPE_MATCH)
    return _batch_variable_class()(value, source=builder.source)


@functools.cache
def _batch_variable_class() -> Any:
    class EnumBatch(torch._dynamo.variables.UserDefinedObjectVariable):  # type: ignore[misc]
        def as_python_constant(self) -> Any:
            raise torch._dynamo.variables.base.AsPythonConstantNotImplementedError(self)

    return EnumBatch


# Pins of auto fields go by `id`, on which Dynamo would guard, and so compile once per instance.
# Traced code keeps its own on Dynamo's variables; `vmap` needs them to broadcast `in_dims`.
# An `untraced` function takes only constants, so `show` hands it the variables.
_shown: list[Any] = []  # One list serves, as Dynamo compiles under one lock.


def show(owner: Any, value: Any) -> None:
    """In traced code, name the instance and the value for `set_pin` or `get_pin`."""
    torch._dynamo.comptime.comptime(_take_variables)


def _take_variables(context: Any) -> None:
    for name in ("value", "owner"):
        local = context.get_local(name)
        _shown.append(local._i_will_not_complain_if_bc_breaks_VariableTracker().realize())


@untraced
def set_pin(name: str, role: Role) -> None:
    """Keep the role of a field for the rest of the trace, while it has the value shown."""
    owner, value = _shown.pop(), _shown.pop()
    vars(owner).setdefault("leafwise_pins", {})[name] = value, role


@untraced
def get_pin(name: str) -> "Role | None":
    """Give the role that is pinned for a field with the value shown, if any."""
    owner, value = _shown.pop(), _shown.pop()
    # Only an input has a source, and a real object behind it.
    if owner.source is not None and value.source is not None:
        return pinned_roles(owner.value).get(name)
    pinned, role = vars(owner).get("leafwise_pins", {}).get(name, (None, None))
    return role if pinned is value else None


def specialized(number: Any) -> Any:
    """Give the value of a number that Dynamo may have made symbolic, and guard on it."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)
