"""What the bridge does to the private parts of torch and attrs."""

import gc
import inspect

import attrs
import pytest

torch = pytest.importorskip("torch")

import torch.utils._pytree as pytree  # noqa: E402

import leafwise as lw  # noqa: E402
from leafwise.torch import _statics, _torch_internals, registered  # noqa: E402
from tests.torch import classes as c  # noqa: E402


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="eager")


def test_a_missing_dispatch_table_is_told(monkeypatch):
    builder = torch._dynamo.variables.builder.VariableBuilder
    monkeypatch.delattr(builder, "_type_dispatch_impl")
    told = pytest.warns(lw.LeafwiseWarning, match="_type_dispatch_impl.*each batch")
    with told, registered(c.Phase):
        pass


def test_a_mark_that_dynamo_does_not_read_is_told(monkeypatch):
    _torch_internals._check_stand_ins(torch._dynamo)
    monkeypatch.setattr(_torch_internals, "_STAND_IN", "_renamed")
    with pytest.warns(lw.LeafwiseWarning, match="lacks _renamed"):
        _torch_internals._check_stand_ins(torch._dynamo)


def test_statics_live_as_long_as_the_code_compiled_for_them():
    def double(inner):
        return pytree.tree_map(lambda w: 2 * w, inner)

    def forget():
        torch.compiler.reset()
        gc.collect()
        gc.collect()

    forget()
    before = len(vars(_statics._compiled))
    with registered(c.Inner):
        for scale in [(1,), (2,)]:
            assert compiled(double)(c.Inner(torch.ones(1), scale)).scale == scale
        gc.collect()
        assert len(vars(_statics._compiled)) >= before + 2
        with torch.compiler.set_stance("fail_on_recompile"):
            assert compiled(double)(c.Inner(torch.ones(1), (1,))).scale == (1,)
    forget()
    assert len(vars(_statics._compiled)) == before


def with_three_item_hooks(cls):
    """Give `cls` the `__setattr__` that attrs generates after 26.1."""
    sa_attrs = {
        field.name: (field, hook, inspect.isgeneratorfunction(hook))
        for field in attrs.fields(cls)
        for hook in [field.on_setattr or attrs.setters.convert]
    }

    def __setattr__(self, name, value):
        field, hook, is_generator = sa_attrs[name]
        result = hook(self, field, value)
        object.__setattr__(self, name, next(result) if is_generator else result)
        if is_generator:
            next(result, None)

    cls.__setattr__ = __setattr__
    return cls


def test_hooks_with_three_items_and_generators():
    def doubled_and_mirrored(obj, field, value):
        yield 2 * value
        obj.x = -obj.y

    @with_three_item_hooks
    @attrs.define
    class Pair:
        x: object = attrs.field(converter=torch.abs)
        y: object = attrs.field(on_setattr=doubled_and_mirrored)

    def assign(value):
        pair = Pair(value, value)
        pair.x = -value
        first = pair.x
        pair.y = value
        return first, pair.x, pair.y

    with registered(Pair):
        assert [x.item() for x in assign(torch.tensor(3.0))] == [3, 6, 6]
        assert [x.item() for x in compiled(assign)(torch.tensor(3.0))] == [3, 6, 6]
