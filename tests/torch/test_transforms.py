import dataclasses
import types

import attrs
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.utils._pytree as pytree  # noqa: E402

import leafwise as lw  # noqa: E402
from leafwise.torch import registered  # noqa: E402
from tests.torch import classes as c  # noqa: E402
from tests.torch.classes import Call, Phase, assert_same, outer, step  # noqa: E402


@pytest.fixture(autouse=True)
def _registered():
    torch.compiler.reset()
    with registered(*c.EVERY):
        yield


def compiled(function, *_):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def strict(function, example):
    return torch.export.export(Call(function), (example,), strict=True).module()


def non_strict(function, example):
    return torch.export.export(Call(function), (example,), strict=False).module()


exports = pytest.mark.parametrize("transform", [strict, non_strict])
transforms = pytest.mark.parametrize("transform", [strict, non_strict, compiled])


@transforms
@pytest.mark.parametrize(
    "make_extra",
    [
        lambda x: None,
        lambda x: 1.5,
        lambda x: x,
        lambda x: [x, "relu"],
        lambda x: {"b": (x, 2.0), "a": c.Pair("p", c.Inner(x + 1))},
    ],
    ids=["none", "float", "tensor", "mixed", "nested"],
)
def test_nested_classes_go_in_and_come_out(transform, make_extra):
    run = transform(step, outer(extra=make_extra(torch.ones(2))))
    other = outer(extra=make_extra(torch.zeros(2)))
    other.x += 1
    assert_same(run(other), step(other))


@transforms
def test_statics_come_out_exactly(transform):
    name = (True, -0.0, [1, {"k": 1.0}], c.Config(), Phase.RUN, torch.float16, torch.relu)
    example = outer(name=name)
    result = transform(step, example)(example)
    assert_same(result, step(example))
    assert repr(result.name) == repr(name)


def build_every_kind(x):
    checked = c.Checked(-x, 2)
    checked.x, checked.extra = -2 * x, [x + 1, "relu"]
    return (
        checked,
        attrs.evolve(c.Inner(x, c.Config(3.0)), w=x * 3),
        c.Unslotted(x + 1),
        c.Derived(x + 2),
        c.Undecorated(x + 3),
        c.Record(x + 4),
        c.FrozenRecord(x + 5),
        c.Attrs(x - 6),
        c.Generic(x + 7),
        c.Bag(b=x + 8, a=x + 9),
        c.OrderedBag(b=x + 10, a=x + 11),
        c.Machine(x + 12, Phase.RUN),
    )


@transforms
def test_every_kind_of_class_is_constructed_in_forward(transform):
    run = transform(build_every_kind, torch.ones(2))
    assert_same(run(torch.arange(2.0)), build_every_kind(torch.arange(2.0)))


@lw.define(weakref_slot=False)  # So that it has a twin on Python 3.11 too.
class Twinned:
    x: object
    extra: object = lw.auto()


@transforms
def test_a_class_with_a_twin_is_constructed_in_forward(transform):
    with registered(Twinned):
        run = transform(lambda x: Twinned(x + 1, "relu"), torch.ones(2))
        assert_same(run(torch.zeros(2)), Twinned(torch.ones(2), "relu"))


@transforms
def test_every_kind_of_class_is_an_input(transform):
    def double(tree):
        return pytree.tree_map(lambda t: t * 2 if t.is_floating_point() else t, tree)

    run = transform(double, build_every_kind(torch.ones(2)))
    other = build_every_kind(torch.arange(2.0))
    assert_same(run(other), double(other))


@pytest.mark.parametrize(
    "transform", [strict, non_strict, compiled, lambda f, _: torch.func.vmap(f)]
)
def test_an_array_default_is_a_tensor_under_a_transform(transform):
    x = torch.ones(2)
    bias = transform(lambda x: c.Biased(x + 1), x)(x).bias
    assert bias.dtype == torch.float32
    assert (bias == 0.5).all()
    assert not isinstance(c.Biased(x).bias, torch.Tensor)


@pytest.mark.parametrize("is_strict", [True, False])
@pytest.mark.parametrize("by_tensor", [True, False])
def test_dynamic_shapes(is_strict, by_tensor):
    def make(rows):
        return outer(rows, [torch.ones(rows), "relu", c.Machine(torch.ones(1), Phase.RUN)])

    example, rows = make(3), {0: torch.export.Dim("rows")}
    shapes = ([rows, [rows], [rows, [None, [None]]]],)
    if by_tensor:
        shapes = torch.export.ShapesCollection()
        for tensor in (example.x, example.inner.w, example.extra[0]):
            shapes[tensor] = rows
    program = torch.export.export(
        Call(step), (example,), dynamic_shapes=shapes, strict=is_strict
    )
    assert_same(program.module()(make(5)), step(make(5)))


@pytest.mark.parametrize("is_strict", [True, False])
def test_a_dynamic_size_is_not_baked_into_a_static(is_strict):
    with pytest.raises(
        Exception, match=r"Inner\.scale .* dynamic size|Constraints violated"
    ):
        torch.export.export(
            Call(lambda x: c.Inner(x + 1, x.shape[0])),
            (torch.ones(3),),
            dynamic_shapes=({0: torch.export.Dim("rows")},),
            strict=is_strict,
        )


@exports
@pytest.mark.parametrize(("ours", "theirs"), [(2, 2.0), ((1,), (True,)), (0.0, -0.0)])
def test_a_program_refuses_other_statics(transform, ours, theirs):
    run = transform(step, outer(name=ours))
    with pytest.raises(ValueError, match="tree spec"):
        run(outer(name=theirs))


def scale(inner):
    return c.Inner(inner.w * inner.scale, inner.scale)


@pytest.mark.parametrize("function", [scale, torch.func.vmap(scale)])
def test_compiled_code_tells_statics_apart(function):
    run = compiled(function)
    for value in (2, 2.0, 3.0, 3, True):
        example = c.Inner(torch.arange(3), value)
        assert_same(run(example), scale(example))


@pytest.mark.parametrize("function", [step, torch.func.vmap(step)])
def test_equal_statics_compile_once(function):
    run = compiled(function)

    def make():
        return outer(extra=[torch.ones(3), "relu"], name=[1.5, c.Config()])

    run(make())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(run(make()), step(make()))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method:DeprecationWarning")
def test_the_default_backend():
    example = outer(extra=[torch.ones(2), "relu"])
    assert_same(torch.compile(step, fullgraph=True)(example), step(example))


@transforms
def test_a_tensor_in_a_static_field_is_refused(transform):
    x = torch.ones(2)
    with pytest.raises(Exception, match=r"Inner\.scale is static but holds a torch tensor"):
        transform(lambda x: c.Inner(x, x + 1), x)(x)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("extra", [None, [torch.ones(3), "relu"]], ids=["none", "mixed"])
def test_vmap_and_grad(wrap, extra):
    example = outer(extra=extra, name=(1.0, "a"))
    assert_same(wrap(torch.func.vmap(step))(example), step(example))

    def loss(o):
        return (o.x * o.inner.w).sum() * o.inner.scale

    gradient = wrap(torch.func.grad(loss))(example)
    zero = extra and [torch.zeros(3), "relu"]
    expected = c.Outer(2 * example.inner.w, c.Inner(2 * example.x), zero, (1.0, "a"))
    assert_same(gradient, expected)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_in_dims_may_be_an_instance(wrap):
    example = outer(extra=[torch.ones(7), "relu"])
    dims = pytree.tree_map(lambda t: 0 if len(t) == 3 else None, example)
    mapped = torch.func.vmap(lambda o: o.x.sum() + o.extra[0].sum(), (dims,))
    total = wrap(mapped)(example)
    torch.testing.assert_close(total, example.x.sum(1) + 7)


def advance(m):
    done = m.x.sum(-1) > 0
    phase = pytree.tree_map(lambda a, b: torch.where(done, a, b), Phase.RUN, m.phase)
    return c.Machine(m.x + (m.phase == Phase.RUN), phase)


@exports
def test_one_program_serves_every_member(transform):
    run = transform(advance, c.Machine(torch.ones(2), Phase.WARM))
    for phase in Phase:
        for x in (torch.ones(2), -torch.ones(2)):
            result, expected = run(c.Machine(x, phase)), advance(c.Machine(x, phase))
            assert result.phase is expected.phase
            assert_same(result, expected)


def lanes(*phases):
    return pytree.tree_map(lambda *leaves: torch.stack(leaves), *phases)


@transforms
def test_batched_enums(transform):
    def make(*phases):
        return c.Machine(torch.tensor([[-3.0, 1.0], [1.0, 1.0]]), lanes(*phases))

    run = transform(advance, make(Phase.WARM, Phase.WARM))
    run(make(Phase.WARM, Phase.WARM))
    with torch.compiler.set_stance("fail_on_recompile"):
        other = make(Phase.RUN, Phase.WARM)
        result = run(other)
    assert result.phase.tolist() == [Phase.RUN, Phase.RUN]
    assert_same(result, advance(other))


def test_vmap_batches_an_enum():
    x = torch.tensor([[-1.0], [1.0]])
    result = torch.func.vmap(lambda x: advance(c.Machine(x, Phase.WARM)))(x)
    assert result.phase.tolist() == [Phase.WARM, Phase.RUN]
    assert torch.func.vmap(advance)(result).x.tolist() == [[-1.0], [2.0]]


@transforms
def test_evolve_in_forward(transform):
    def change(o):
        return attrs.evolve(o, x=o.x + 1)

    assert_same(transform(change, outer())(outer()), change(outer()))


def test_compiled_code_tells_members_and_batches_apart():
    def is_warm(m):
        return m.x + (m.phase == Phase.WARM) + 10 * (m.phase is Phase.RUN)

    run = compiled(is_warm)
    batches = lanes(Phase.WARM, Phase.RUN), lanes(Phase.RUN, Phase.WARM)
    for phase in (*batches, Phase.RUN, Phase.WARM, *batches):
        machine = c.Machine(torch.zeros(2), phase)
        assert_same(run(machine), is_warm(machine))


def test_assignment_in_compiled_code_decides_a_role_afresh():
    def count(o):
        zeros = pytree.tree_map(lambda _: 0, o)
        before = len(pytree.tree_leaves(zeros))
        zeros.extra = "relu"
        return o.x + 10 * before + len(pytree.tree_leaves(zeros))

    example = outer(extra=torch.ones(1))
    assert_same(compiled(count)(example), example.x + 32)


class Tag:
    def __init__(self, text):
        self.text = text


class SlottedTag:
    __slots__ = ("text",)
    __init__ = Tag.__init__


@pytest.mark.parametrize("name", [Tag("a"), SlottedTag("a"), lambda x: x])
def test_any_object_passes_through_a_static_field_of_a_strict_export(name):
    example = outer(name=name)
    assert strict(step, example)(example).name is name


@pytest.mark.parametrize("cls", [Tag, SlottedTag])
def test_an_object_that_dynamo_never_built_is_refused_as_a_static(cls):
    with pytest.raises(Exception, match=r"Inner\.scale .*Tag that was built in compiled"):
        strict(lambda x: c.Inner(x + 1, cls("a")), torch.ones(2))


def test_a_numpy_static_needs_a_non_strict_export():
    example = outer(name=np.arange(2))
    assert non_strict(step, example)(example).name.tolist() == [0, 1]
    with pytest.raises(Exception, match=r"Outer\.name is static but holds a NumPy array"):
        strict(step, example)


@pytest.mark.parametrize("values", [(2, 3), (0.5, 0.25)])
def test_a_numeric_static_may_change_between_compiled_calls(values):
    @lw.frozen
    class Scaled:
        x: object
        s: object = lw.static()

    with registered(Scaled):
        step = torch.compile(
            lambda c: Scaled(c.x * c.s, c.s), fullgraph=True, backend="eager"
        )
        for value in values:
            result = step(Scaled(torch.ones(1), value))
            assert (result.x.item(), result.s) == (value, value)


@dataclasses.dataclass
class Settings:
    dt: float


def double(inner):
    return pytree.tree_map(lambda w: w * inner.scale.dt, inner)


@pytest.mark.parametrize("record", [Settings, types.SimpleNamespace])
def test_a_static_record_that_changes_gives_no_stale_result(record):
    run = torch.compile(double, fullgraph=True, backend="eager")
    first, second = (c.Inner(torch.ones(1), record(dt=2)) for _ in range(2))
    run(first).scale.dt = 7
    run(second)
    first.scale.dt = 3
    assert_same(run(second), c.Inner(torch.full((1,), 2.0), record(dt=2)))
    assert_same(run(first), c.Inner(torch.full((1,), 3.0), record(dt=3)))


@attrs.frozen(cache_hash=True)
class Hashed:
    dt: float


def test_a_static_record_that_caches_its_hash_comes_out_hashable():
    run = torch.compile(double, fullgraph=True, backend="eager")
    assert hash(run(c.Inner(torch.ones(1), Hashed(2))).scale) == hash(Hashed(2))


def test_a_static_record_keeps_an_attribute_that_is_no_field():
    inner = c.Inner(torch.ones(1), Settings(2))
    inner.scale.note = "kept"
    assert (
        torch.compile(double, fullgraph=True, backend="eager")(inner).scale.note == "kept"
    )


def test_compiled_code_unflattens_a_static_as_it_was_flattened():
    sizes = [1]
    spec = pytree.tree_structure(c.Inner(0, sizes))
    sizes.append(2)
    rebuild = torch.compile(
        lambda w: spec.unflatten([w + 1]), fullgraph=True, backend="eager"
    )
    assert rebuild(torch.ones(1)).scale == [1]


@exports
def test_a_program_refuses_a_static_that_was_changed_in_place(transform):
    example = c.Inner(torch.ones(1), Tag(2))
    run = transform(lambda inner: inner.w * inner.scale.text, example)
    assert run(example) == 2
    example.scale.text = 3
    with pytest.raises(ValueError, match="tree spec"):
        run(example)
