import collections
import dataclasses
import enum
import itertools
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.export import register
from tests.support import A, Layer, Lazy, Model, P, S, model, run_python

for shared in (A, S, P, Lazy, Layer, Model):
    register(shared)

X = np.arange(2, dtype=np.float32)
serial = itertools.count()


@register
@lw.frozen_static
class Options:
    order: int
    dtype: object = jnp.bfloat16


@register
class Pair(typing.NamedTuple):
    first: object
    second: object


@register
class Spring(S):
    pass


@lw.frozen
class Scaler:
    factor: object

    def __call__(self, x):
        return self.factor * x


register(Scaler)


def scale(factor, x, unit="m"):
    return factor * x


def unique():
    return f"test-export-{next(serial)}"


def serialized(function, *args):
    return bytes(jax.export.export(jax.jit(function))(*args).serialize())


def reloaded(function, *args):
    return jax.export.deserialize(bytearray(serialized(function, *args)))


TREES = {
    "nested": model,
    "statics": lambda: S(X, {"b": (2, -0.0, True), 1: [np.arange(2), {P.A}, ...]}),
    "function": lambda: S(X, jax.nn.relu),
    "record as static": lambda: S(X, Options(2)),
    "record as node": lambda: A(X, Options(2)),
    "subclass": lambda: Spring(X, "m"),
    "auto array": lambda: A(X, X),
    "auto static": lambda: A(X, (2, 3)),
    "auto ellipsis": lambda: A(X, ...),
    "auto none": lambda: A(X, None),
    "mixed list": lambda: A(X, [X, "relu", None, ...]),
    "mixed nested": lambda: A(X, {2: (1.0, X), 1: "a", 3: Layer(X)}),
    "mixed ordered": lambda: A(X, collections.OrderedDict(b=X, a="relu")),
    "mixed named": lambda: A(X, Pair("relu", X)),
    "named tuple": lambda: Pair(X, S(X, 1)),
    "enums": lambda: [P.B, Lazy.B, P(jnp.array([2, 0])), A(P.C, Lazy.A)],
    "key": lambda: A(X, jax.random.key(1)),
    "partial": lambda: lw.partial(scale, X, unit="s"),
    "partial of a pytree": lambda: lw.partial(Scaler(X), X),
}


@pytest.mark.parametrize("make", TREES.values(), ids=TREES)
def test_a_tree_comes_back_with_its_exact_structure(make):
    tree = make()
    result = reloaded(lambda tree: tree, tree).call(tree)
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    assert lw.tree.equal(result, jax.jit(lambda tree: tree)(tree))


def test_a_loaded_program_refuses_other_statics():
    loaded = reloaded(lambda s: s.x * s.s, S(X, 2))
    assert loaded.call(S(X, 2)).tolist() == [0, 2]
    with pytest.raises(ValueError, match="pytree structure"):
        loaded.call(S(X, 2.0))


def test_a_loaded_program_gives_members_and_gradients():
    exported = jax.export.export(jax.jit(lambda a: (a.s[0] @ a.x, P.C)))(A(X, [X, "a"]))
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    assert loaded.call(A(X, [X, "a"]))[1] is P.C
    gradient = jax.grad(lambda a: loaded.call(a)[0])(A(X, [2 * X, "a"]))
    assert gradient.x.tolist() == [0, 2]
    assert gradient.s[1] == "a"


def test_stored_trees_name_nothing_private():
    stored = serialized(lambda *trees: trees, *(make() for make in TREES.values()))
    assert b"leafwise.tree:Mixed" in stored
    assert b"jax.nn:relu" in stored
    for private in (b"leafwise.tree._", b"leafwise._", b"leafwise generated", b"jax._src"):
        assert private not in stored


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: S(X, object()), r"^S\.s can't be serialized"),
        (lambda: A(X, lambda: 0), r"^A\.s can't .*<lambda>"),
        (lambda: A(X, {"k": [X, object()]}), r"^A\.s\['k'\]\[1\] can't"),
        (lambda: lw.partial(lambda x: x, X), r"^A partial's function can't"),
        (lambda: lw.partial(scale, X, object()), r"^A partial's argument \[1\] can't"),
        (lambda: lw.pack([X]), "Packed can't .* pack it inside"),
        (lambda: lw.ravel([X])[1], "Structure can't .* Close over it"),
        (lambda: lw.tree.partition([X])[1], "AuxData can't"),
        (lambda: lw.PyTreeProxy([X]), "Proxy can't .* Wrap the value inside"),
        (lambda: lw.PyTreeProxy(scale), "Proxy can't"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name(make, message):
    with pytest.raises(TypeError, match=message):
        serialized(lambda tree: X + 1, make())


def test_a_nested_class_needs_its_own_registration():
    @lw.frozen
    class Inner:
        x: object

    with pytest.raises(ValueError, match=r"unregistered type .*Inner"):
        serialized(lambda a: a, A(X, Inner(X)))
    register(Inner)
    assert reloaded(lambda a: a.s.x, A(X, Inner(X))).call(A(X, Inner(X)))[1] == 1


def test_registering_again_does_nothing():
    assert register(S) is S
    assert register(S, name="tests.support:S") is S
    assert register(lw.Partial) is lw.Partial
    with pytest.raises(ValueError, match=r"already registered as 'tests\.support:S'"):
        register(S, name="other")


def test_a_taken_name_is_refused_and_leaves_the_class_free():
    @lw.frozen
    class Local:
        x: object

    with pytest.raises(ValueError, match=r"names another class, tests\.support:S.*name="):
        register(Local, name="tests.support:S")
    with pytest.raises(ValueError, match="Duplicate"):
        register(Local, name="collections.OrderedDict")
    name = unique()
    assert register(name=name)(Local) is Local
    assert name.encode() in serialized(lambda x: x, Local(X))


def test_a_registered_local_class_may_be_a_static_value():
    @register(name=unique())
    class Scheme(enum.Enum):
        EULER = "euler"

    tree = S(X, Scheme.EULER)
    assert reloaded(lambda s: s, tree).call(tree).s is Scheme.EULER


def test_a_class_from_register_generic():
    class Bag:
        def __init__(self, x, unit):
            self.x, self.unit = x, unit

    with pytest.raises(TypeError, match="not a pytree"):
        register(Bag)
    register(lw.register_generic(Bag, ["x"], ["unit"]))
    assert reloaded(lambda bag: bag, Bag(X, "m")).call(Bag(X, "m")).unit == "m"


def test_other_things_are_refused():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Foreign:
        x: object

    with pytest.raises(TypeError, match="register_pytree_node_serialization"):
        register(Foreign)
    with pytest.raises(TypeError, match="pack it inside"):
        register(lw.Packed)
    with pytest.raises(TypeError, match="name="):
        register("my.State")
    with pytest.raises(TypeError, match="non-empty str"):
        register(S, name="")


def renamed(old, new, make):
    """Serialize with the class `old`, as if `new` were its later definition."""
    name = unique()
    register(old, name=f"{name}-old")
    register(new, name=f"{name}-new")
    stored = serialized(lambda _: X + 1, make(old))
    return bytearray(stored.replace(f"{name}-old".encode(), f"{name}-new".encode()))


def fields(**roles):
    return lw.frozen(type("State", (), {}), these={k: v() for k, v in roles.items()})


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (
            {"b": lw.array, "a": lw.array, "s": lw.static},
            r"\['a', 'b'\], but has \['b', 'a'\]",
        ),
        ({"a": lw.array, "b": lw.array, "s": lw.array}, "children"),
        ({"a": lw.array, "b": lw.array}, r"static fields \['s'\], but has \[\]"),
    ],
)
def test_a_class_whose_fields_changed_is_refused(changed, message):
    old = fields(a=lw.array, b=lw.array, s=lw.static)
    stored = renamed(old, fields(**changed), lambda cls: cls(X, X, 1))
    with pytest.raises(ValueError, match=message):
        jax.export.deserialize(stored)


def test_a_renumbered_enum_is_refused():
    old, new = lw.Enum("Phase", {"A": 0, "B": 1}), lw.Enum("Phase", {"B": 0, "A": 1})
    with pytest.raises(ValueError, match="Phase was exported with the members"):
        jax.export.deserialize(renamed(old, new, lambda cls: cls.A))


def test_a_reordered_named_tuple_is_refused():
    old, new = collections.namedtuple("T", "a b"), collections.namedtuple("T", "b a")
    with pytest.raises(ValueError, match="T was exported with the fields"):
        jax.export.deserialize(renamed(old, new, lambda cls: cls(X, X)))


SOLVER_CLASSES = """
import enum, pathlib, sys
import jax, jax.numpy as jnp
import leafwise as lw
from leafwise.export import register

@register
class Phase(lw.Enum):
    RUNNING = enum.auto()
    DONE = enum.auto()

@register(name="solver.State")
@lw.frozen
class State:
    x: jax.Array
    phase: Phase = Phase.RUNNING
    tolerance: float = lw.static(default=1e-5)
    target: list = lw.auto(factory=lambda: [jnp.float32(2), "sqrt"])

file = pathlib.Path(sys.argv[1])
"""


def test_a_solver_defined_in_main_runs_in_a_fresh_process(tmp_path):
    save = """
def step(state):
    x = (state.x + state.target[0] / state.x) / 2
    done = abs(x - state.x) < state.tolerance
    return lw.replace(state, x=x, phase=Phase.where(done, Phase.DONE, Phase.RUNNING))

solve = jax.jit(lambda s: jax.lax.while_loop(lambda s: s.phase != Phase.DONE, step, s))
file.write_bytes(jax.export.export(solve)(State(jnp.float32(1))).serialize())
"""
    load = """
solve = jax.export.deserialize(bytearray(file.read_bytes())).call
result = solve(State(jnp.float32(1), target=[jnp.float32(9), "sqrt"]))
print(result.x, result.phase is Phase.DONE, result.tolerance, result.target[1])
"""
    run_python(SOLVER_CLASSES + save, tmp_path / "solver")
    assert run_python(SOLVER_CLASSES + load, tmp_path / "solver") == "3.0 True 1e-05 sqrt\n"


def test_a_missing_flatbuffers_says_how_to_install_the_extra():
    code = """
        import sys
        sys.modules["flatbuffers"] = None
        try:
            import leafwise.export
        except ModuleNotFoundError as error:
            print(error)
    """
    assert 'pip install ".[export]"' in run_python(code)
