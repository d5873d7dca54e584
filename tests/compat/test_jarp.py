import dataclasses
import enum
import importlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.compat import jarp
from tests.released.test_pickled_names import private_modules
from tests.support import COPIERS, S, counted, run_python

PATHS = ["", ".lax", ".tree", ".tree.attrs", ".tree.codegen", ".tree.prelude"]


class Phase(jarp.Enum):
    START = enum.auto()
    DONE = enum.auto()


@pytest.mark.parametrize("path", PATHS)
def test_a_name_means_one_thing_on_every_path_and_pickles_by_a_public_one(path):
    module = importlib.import_module(f"leafwise.compat.jarp{path}")
    for name in module.__all__:
        value = getattr(module, name)
        assert getattr(jarp, name, value) is getattr(jarp.tree, name, value) is value
        if callable(value):
            assert pickle.loads(pickle.dumps(value)) is value
            assert not private_modules(pickle.dumps(value))


def test_the_other_import_paths():
    from leafwise.compat.jarp.tree.attrs import define
    from leafwise.compat.jarp.tree.codegen import register_generic
    from leafwise.compat.jarp.tree.prelude import Partial, PyTreeProxy, partial

    assert (Partial, PyTreeProxy, partial) == (lw.Partial, lw.PyTreeProxy, lw.partial)
    assert (define, register_generic) == (jarp.define, jarp.register_generic)
    assert jarp.__version__ == lw.__version__
    assert not hasattr(jarp, "LaxWrapper")


def test_the_import_loads_no_warp_and_leaves_the_main_namespace_alone():
    code = """
        import sys
        import leafwise
        assert "leafwise.compat" not in sys.modules
        from leafwise.compat.jarp import *
        assert "warp" not in sys.modules and not hasattr(leafwise, "fallback_jit")
    """
    run_python(code, env={"JAX_PLATFORMS": "none"})


def test_the_warp_names():
    wp = pytest.importorskip("warp", reason="needs the extra leafwise[warp]")
    from leafwise.compat.jarp.warp.types import vec3

    for name in ("jax_callable", "jax_kernel", "struct"):
        assert getattr(jarp, name) is getattr(jarp.warp, name) is getattr(lw.warp, name)
    assert vec3 is jarp.warp.types.vec3 is wp.vec3f

    def copy(x: wp.array[vec3], out: wp.array[vec3]) -> None:
        wp.copy(out, x)

    function: jarp.warp.FfiCallableProtocol = jarp.jax_callable(copy)
    x = jnp.eye(3)
    assert (function(x, output_dims={"out": x.shape}, vmap_method=None)[0] == x).all()
    assert jarp.warp.FfiKernelProtocol is not jarp.warp.FfiCallableProtocol


@pytest.mark.parametrize("source", ["int64", "uint64", ">i8"])
def test_to_warp_narrows_indices_whose_values_fit(source):
    wp = pytest.importorskip("warp", reason="needs the extra leafwise[warp]")
    cells = np.array([[0, 1, 2, 3], [4, 5, 6, 2**31 - 1]], source)
    mesh = jarp.to_warp(
        {"cells": cells, "ids": cells[0]}, {"cells": wp.vec4i, "ids": wp.uint8}
    )
    assert (mesh["cells"].dtype, mesh["ids"].dtype) == (wp.vec4i, wp.uint8)
    assert mesh["cells"].numpy().tolist() == cells.tolist()
    assert jarp.to_warp(jnp.array([3, 4]), wp.int8).numpy().tolist() == [3, 4]
    with pytest.raises(ValueError, match=r"\['cells'\] holds an integer that i32 can't"):
        jarp.to_warp({"cells": cells + 1}, wp.vec4i)
    with pytest.raises(ValueError, match="u32 can't"):
        jarp.to_warp(np.array([-1]), wp.uint32)


def test_comparisons_of_members_give_arrays_in_and_out_of_jit():
    def running(phase):
        return (~(phase == Phase.DONE)).astype(int), (phase != Phase.DONE).astype(int)

    for function in (running, jax.jit(running)):
        assert function(Phase.START) == (1, 1)
        assert function(Phase.DONE) == (0, 0)


def test_where_and_select_of_an_enum_take_any_trees():
    mask = jnp.array([True, False])
    assert Phase.where(mask, Phase.DONE, Phase.START).tolist() == [Phase.DONE, Phase.START]
    chosen = jarp.Enum.where(
        mask, {"x": 1.0, "p": Phase.DONE}, {"x": 2.0, "p": Phase.START}
    )
    assert (chosen["x"].tolist(), chosen["p"].value.tolist()) == ([1, 2], [1, 0])
    assert Phase.select([mask], [(1, "m")], default=(5, "m"))[0].tolist() == [1, 5]


@pytest.mark.parametrize("owner", [jarp.tree, Phase])
def test_a_mask_that_fits_rows_and_columns_is_refused_until_it_has_an_axis(owner):
    mask, ones, zeros = np.array([True, False]), np.ones((2, 2)), np.zeros((2, 2))
    for choose in (
        lambda **axis: owner.where(mask, ones, zeros, **axis),
        lambda **axis: owner.select([mask], [ones], zeros, **axis),
    ):
        with pytest.raises(ValueError, match=r"axis=0 to choose rows, or axis=-1"):
            choose()
        assert choose(axis=0).tolist() == [[1, 1], [0, 0]]
        assert choose(axis=-1).tolist() == np.where(mask, ones, zeros).tolist()


@pytest.mark.parametrize(
    ("decorator", "pytree", "kind"),
    [
        (jarp.define, True, "data"),
        (jarp.define, None, "data"),
        (jarp.define, False, "none"),
        (jarp.define, "NONE", "none"),
        (jarp.frozen, "DATA", "data"),
        (jarp.frozen, "Static", "static"),
        (jarp.frozen, jarp.tree.PyTreeType.STATIC, "static"),
        (jarp.frozen, lw.tree.PyTreeType.NONE, "none"),
        (jarp.frozen_static, None, "static"),
        (jarp.frozen_static, True, "data"),
    ],
)
def test_spellings_of_pytree(decorator, pytree, kind):
    @decorator(pytree=pytree, kw_only=True)
    class Box:
        x: float

    box = Box(x=1.0)
    assert jax.tree.leaves(box) == {"data": [1.0], "static": [], "none": [box]}[kind]


def test_spellings_of_roles():
    @jarp.define
    class Box:
        a: object = jarp.field(static="DATA")
        b: object = jarp.field(static="META")
        c: object = jarp.field(static="STATIC")
        d: object = jarp.field(static="AUTO")
        e: object = jarp.field(static=jarp.tree.FieldType.AUTO)
        f: object = jarp.field(static=True)
        g: object = jarp.field(default=7)

    assert jax.tree.leaves(Box(1, 2, 3, 4, jnp.array(5), 6)) == [1, 5, 7]
    assert jarp.tree.FieldType("AUTO") is jarp.tree.FieldType.AUTO
    assert jarp.tree.PyTreeType(False) is jarp.tree.PyTreeType.NONE
    with pytest.raises(ValueError, match="'sometimes' is not a field role"):
        jarp.field(static="SOMETIMES")
    with pytest.raises(ValueError, match="pytree=1 is unknown"):
        jarp.define(pytree=1)


def test_the_filters_take_obj():
    x = jnp.ones(2)
    assert (jarp.is_data(obj=[x]), jarp.is_data(obj="m")) == (True, False)
    assert (jarp.tree.is_leaf(obj=x), jarp.tree.is_leaf(obj=[x])) == (True, False)
    leaves, aux = jarp.tree.partition(obj=(x, "m"))
    assert jarp.tree.combine(leaves, aux)[1] == "m"


@pytest.mark.parametrize("register", [jarp.register_fieldz, jarp.register_generic])
def test_is_data_as_a_filter_looks_inside_containers(register):
    @dataclasses.dataclass
    class Box:
        x: object

    register(Box, auto_fields=["x"], filter_spec=jarp.is_data)
    assert jax.tree.leaves(Box([jnp.array(1.0), "relu"])) == [1.0]
    functions = jarp.tree.codegen_pytree_functions(
        Box, auto_fields=["x"], filter_spec=callable
    )
    assert list(functions.flatten(Box(len))[0]) == [len]


def test_a_mask_gives_a_bool_vector():
    tree = {"a": jnp.array([1.0, -2.0]), "b": S(3.0, "m"), "key": jax.random.key(0), "n": 4}
    vector, structure = jarp.ravel(tree)
    for ravel in (structure.ravel, lw.filter_jit(structure.ravel)):
        mask = ravel({**tree, "a": tree["a"] > 0, "b": S(np.True_, "m")})
        np.testing.assert_array_equal(mask, np.array([True, False, True]), strict=True)
    assert structure.ravel({**tree, "a": tree["a"] > 0, "b": S(False, "m")}).dtype == bool
    assert structure.ravel(mask).dtype == bool
    for other in (tree, vector, {**tree, "a": tree["a"] > 0}):
        assert structure.ravel(other).dtype == jnp.float32
    assert jarp.ravel({"n": 4})[1].ravel({"n": 4}).dtype == jnp.float32


def test_a_structure_takes_flat_and_crosses_jit():
    @jarp.define
    class Problem:
        structure: jarp.Structure[dict] = jarp.static()

    tree = {"a": jnp.ones((2, 1)), "name": "m"}
    vector, structure = jarp.ravel(tree)
    assert isinstance(structure, jarp.Structure)
    assert (structure.shapes, structure.offsets) == (((2, 1), None), (2, 2))
    assert structure.treedef == jax.tree.structure(tree)
    assert structure.unravel(flat=vector, dtype=int)["a"].dtype == jnp.int32
    total, traces = counted(
        lambda s, p: s.unravel(vector)["a"] + p.structure.unravel(vector)["a"]
    )
    for copier in COPIERS:
        assert copier(structure) == structure
        assert hash(copier(structure)) == hash(structure)
        assert total(copier(structure), Problem(copier(structure))).tolist() == [[2], [2]]
    assert len(traces) == 1


def test_the_methods_of_equal_structures_share_compiled_code():
    traces = []

    def apply(vector, unravel):
        traces.append(None)
        return unravel(flat=vector)

    function = jax.jit(apply, static_argnums=1)
    for held in (1, 1, 2):
        vector, structure = jarp.ravel({"x": jnp.ones(2), "n": held})
        assert function(vector, structure.unravel)["n"] == held
    assert len(traces) == 2
    assert pickle.loads(pickle.dumps(structure.unravel))(vector)["n"] == 2
