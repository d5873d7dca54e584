import pickle
import types

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import leafwise as lw
from tests.support import A, Layer, Lazy, Model, P, S, run_python


@lw.frozen_static
class Options:
    order: int


def x(n):
    return jnp.full(2, n, jnp.float32)


# Each gives trees of one structure, whose leaves differ with `n`.
TREES = {
    "nested": lambda n: Model([Layer(x(n)), Layer(x(n + 1), activation="relu")]),
    "auto array": lambda n: A(x(0), x(n)),
    "auto static": lambda n: A(x(n), (2, 3)),
    "auto none": lambda n: A(x(n), None),
    "auto without leaves": lambda n: A(x(n), Options(2)),
    "mixed list": lambda n: A(x(0), ["relu", x(n), None, {"w": x(n + 1), "n": 1}]),
    "mixed tuple": lambda n: A(x(0), ("relu", x(n))),
    "enums": lambda n: A(P(n), Lazy(n)),
    "enum batches": lambda n: A(P(jnp.array([n, 2])), Lazy(jnp.array([0, n]))),
    "keys": lambda n: A(jax.random.key(n), jax.random.split(jax.random.key(n, impl="rbg"))),
    "partial": lambda n: A(lw.partial(max, x(n), "a", k=x(n)), lw.partial(max, "a")),
    "proxy": lambda n: lw.PyTreeProxy(types.SimpleNamespace(w=x(n), name="a")),
    "packed": lambda n: lw.pack([x(n), P(n), jax.random.key(n)]),
    "optax state": lambda n: jax.tree.map(
        lambda leaf: leaf + n, optax.adam(0.1).init(A(x(0), [x(0), "relu"]))
    ),
}


@pytest.fixture
def through_orbax(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:

        def restore(saved, *target):
            checkpointer.save(tmp_path / "step", saved)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "step", *target)

        yield restore


# Orbax warns that an `eval_shape` target has no shardings.
@pytest.mark.filterwarnings("ignore:Sharding info not provided:UserWarning")
@pytest.mark.parametrize("abstract", [False, True], ids=["concrete", "eval_shape"])
def test_orbax_restores(abstract, through_orbax):
    def make(n):
        return {name: tree(n) for name, tree in TREES.items()}

    target = jax.eval_shape(lambda: make(0)) if abstract else make(0)
    restored = through_orbax(make(1), target)
    assert jax.tree.structure(restored) == jax.tree.structure(make(1))
    assert not lw.tree.diff(restored, make(1))


def test_orbax_gives_the_member_itself(through_orbax):
    assert through_orbax(A(P.C, None), A(P.A, None)).x is P.C


def test_orbax_takes_statics_from_the_target_unchecked(through_orbax):
    restored = through_orbax(
        S(A(x(1), [x(1), "relu"]), "m"), S(A(x(0), [x(0), "tanh"]), "s")
    )
    assert restored == S(A(x(1), [x(1), "tanh"]), "s")


def test_orbax_refuses_a_target_whose_auto_field_has_another_role(through_orbax):
    with pytest.raises(ValueError, match="do not match"):
        through_orbax(A(x(1), x(1)), A(x(0), "static"))


def test_orbax_matches_fields_by_name(through_orbax):
    @lw.frozen
    class Reordered:
        s: object
        x: object

    assert through_orbax(A(x(1), x(2)), Reordered(x(0), x(0))) == Reordered(x(2), x(1))


@pytest.mark.filterwarnings("ignore:Sharding info not provided:UserWarning")
def test_orbax_stores_plain_names(through_orbax):
    stored = through_orbax(A(P.B, ["relu", jnp.float32(2)]))
    assert stored == {"x": {"value": 1}, "s": {"1": 2}}


def test_pickles_open_in_a_fresh_process(tmp_path):
    trees = {name: make(1) for name, make in TREES.items()}
    abstract = {name: jax.eval_shape(lambda t: t, tree) for name, tree in trees.items()}
    stored = trees, abstract, jax.tree.structure(trees["mixed list"])
    (tmp_path / "trees").write_bytes(pickle.dumps(stored))
    code = """
        import pathlib, pickle, sys
        trees, abstract, treedef = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())

        import jax
        from tests.neighbours.test_orbax import TREES, P, lw

        for name, make in TREES.items():
            assert not lw.tree.diff(trees[name], make(1)), name
            assert jax.tree.structure(abstract[name]) == jax.tree.structure(make(1)), name
        assert treedef == jax.tree.structure(trees["mixed list"])
        print(trees["enums"].x is P.B, trees["nested"].layers[1].activation)
    """
    assert run_python(code, tmp_path / "trees") == "True relu\n"
