"""`ravel` and `pack` with equal statics, several meshes and wide integers."""

import gc
import inspect
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import leafwise as lw
from leafwise.testing import check_pytree
from tests.support import COPIERS, A, S, counted, model


def raveled(tree):
    vector, structure = lw.ravel(tree)
    return structure.unravel(vector)


def packed(tree):
    return lw.pack(tree).unpack()


each_trip = pytest.mark.parametrize("trip", [raveled, packed])


class Unit:
    def __init__(self, note):
        self.note = note

    def __eq__(self, other):
        return isinstance(other, Unit)

    def __hash__(self):
        return 0


class TestStatics:
    @each_trip
    def test_an_equal_static_comes_back_as_its_own(self, trip):
        for note in "ab":
            unit = Unit(note)
            result = trip([S(1.0, unit), A(1.0, [jnp.ones(1), unit]), unit])
            assert [result[0].s.note, result[1].s[1].note, result[2].note] == [note] * 3

    @each_trip
    def test_an_equal_dict_key_comes_back_as_its_own(self, trip):
        for key in (1, 1.0, True):
            assert repr(list(trip({key: 0.5}))) == f"[{key}]"
            assert lw.ravel({key: 0.5})[1].names == [f"[{key}]"]

    @each_trip
    def test_dropped_trees_are_freed(self, trip):
        alive = []
        for _ in range(100):
            data = np.ones(3)
            alive.append(weakref.ref(data))
            trip([S(1.0, lambda data=data: data), lambda data=data: data])
        gc.collect()
        assert sum(ref() is not None for ref in alive) <= 8

    @each_trip
    def test_no_tracer_is_kept(self, trip):
        with jax.checking_leaks():
            assert jax.jit(lambda x: trip([S(x, lambda: x), lambda: x])[0].x)(2.0) == 2

    def test_equal_packings_share_a_trace_and_others_do_not(self):
        step, traces = counted(lambda packed: lw.pack(packed.unpack()))
        for name in "aabab":
            assert step(step(lw.pack([S(1.0, name), name]))).unpack()[0].s == name
        assert len(traces) == 2


class TestMethods:
    @pytest.mark.parametrize("route", ["static_argnums", "field", "filter_jit", "tree"])
    def test_unravel_of_equal_structures_traces_once(self, route):
        jit = {
            "static_argnums": lambda f: jax.jit(f, static_argnums=1),
            "filter_jit": lw.filter_jit,
        }.get(route, jax.jit)
        wrap = (lambda f: S(None, f)) if route == "field" else (lambda f: f)
        function, traces = counted(lambda x, f: getattr(f, "s", f)(x)["a"], jit)
        for name, count in [("m", 1), ("m", 1), ("km", 2)]:
            vector, structure = lw.ravel({"a": jnp.ones(2), "unit": name})
            assert function(vector, wrap(structure.unravel)).tolist() == [1, 1]
            assert len(traces) == count

    def test_other_held_values_give_other_results(self):
        function = jax.jit(lambda x, unravel: unravel(x).scale, static_argnums=1)
        for scale in (1, 5):
            vector, structure = lw.ravel(lw.replace(model(), scale=jnp.float32(scale)))
            assert function(vector, structure.unravel) == scale
            assert jax.jit(structure.unravel)(vector).scale == scale
            assert lw.filter_jit(structure.unravel)(vector).scale == scale

    def test_what_a_structure_notes_for_itself_is_no_lost_change(self):
        (vector, structure), other = lw.ravel({"a": 1.0}), lw.ravel({"a": 2.0})[1]

        @lw.filter_jit
        def function(vector, structure, other):
            return structure == other, structure.names, structure.unravel(vector)["a"]

        assert function(vector, structure, other) == (True, ["['a']"], 1)

    def test_it_is_like_any_method(self):
        structure = lw.ravel(model())[1]
        method = structure.unravel
        assert (method.__self__, method.__name__) == (structure, "unravel")
        assert method.__doc__.startswith("Rebuild")
        assert list(inspect.signature(method).parameters) == ["vector", "dtype", "like"]
        assert method != structure.ravel
        assert [copier(method) for copier in COPIERS] == [method] * 3
        assert b"_vectors" not in pickle.dumps(jax.tree.structure(method))
        check_pytree(method)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_meshes_with_the_same_devices_in_another_order(axis_type):
    devices = np.array(jax.devices())
    shardings = [
        jax.NamedSharding(jax.sharding.Mesh(order, "x", (axis_type,)), jax.P("x"))
        for order in (devices, devices[::-1])
    ]
    leaves = [jax.device_put(np.arange(4.0) + n, s) for n, s in enumerate(shardings)]
    assert [leaf.sharding for leaf in raveled(leaves)] == shardings
    for trip in (raveled, packed):
        assert [leaf.tolist() for leaf in trip(leaves)] == [[0, 1, 2, 3], [1, 2, 3, 4]]


class TestWideIntegers:
    """What was made under x64, and is used without it."""

    @pytest.fixture(params=["int64", "uint64"])
    def make(self, request):
        def make(n, then=lambda tree: tree):
            with jax.enable_x64(True):
                return then(
                    {"a": jnp.ones(2, request.param), "n": jnp.array(n, request.param)}
                )

        return make

    def test_a_loaded_packed_is_exact_or_refused(self, make):
        small, large = (make(n, lambda t: pickle.dumps(lw.pack(t))) for n in (7, 2**40 + 1))
        assert pickle.loads(small).unpack()["n"] == 7
        with pytest.raises(ValueError, match=r"\['n'\] holds an integer.*Enable x64"):
            pickle.loads(large)
        with jax.enable_x64(True):
            assert pickle.loads(large).unpack()["n"].item() == 2**40 + 1

    def test_a_packed_that_jax_has_narrowed_on_loading_is_refused(self, make):
        """The first release stored JAX's arrays, and not whether their values need 64 bits."""
        packed = make(7, lw.pack)
        state = packed.__getstate__() | {"buffers": jax.tree.leaves(packed)}
        del state["wide"]
        with pytest.raises(ValueError, match=r"\['a'\] was packed as .64.*Enable x64"):
            lw.Packed.__new__(lw.Packed).__setstate__(pickle.loads(pickle.dumps(state)))

    def test_every_other_way_is_exact_or_refused(self, make):
        ways = [
            lambda n: make(n, lw.pack).unpack(),
            lambda n: make(n, lw.ravel)[1].unravel(np.array([1, 1, n])),
            lambda n: packed(make(n)),
            lambda n: raveled(make(n)),
        ]
        for way in ways:
            assert way(2**30 + 1)["n"].item() == 2**30 + 1
            with pytest.raises(ValueError, match=r"\['n'\] holds an integer"):
                way(2**40 + 1)
