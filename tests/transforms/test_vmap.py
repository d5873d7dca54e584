import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal
from tests.released.test_pickled_names import private_modules
from tests.support import COPIERS, A, Lazy, P, S

KEYS = jax.random.split(jax.random.key(0), 3)


def make(key, width, activation):
    weights = jax.random.normal(key, (width,))
    return {"layer": A(weights, activation), "p": P.B, "k": key, "width": width, "u": "m"}


@pytest.mark.parametrize("transform", [lambda f: f, lw.filter_jit])
def test_it_builds_and_runs_an_ensemble_as_a_loop_would(transform):
    members = [make(key, 2, jnp.tanh) for key in KEYS]
    ensemble = transform(lw.filter_vmap(make))(KEYS, 2, jnp.tanh)
    assert_equal(ensemble, tree.stack(members), rtol=1e-6)
    assert ensemble["p"].tolist() == [P.B] * 3

    @lw.filter_vmap(in_axes=(0, None))
    def predict(member, x):
        return member["layer"].s(member["layer"].x @ x[: member["width"]])

    x = jnp.arange(5.0)
    expected = jnp.stack([predict.__wrapped__(member, x) for member in members])
    assert_equal(transform(predict)(ensemble, x), expected, rtol=1e-5)


@pytest.mark.parametrize("member", [P.B, Lazy.B])
def test_what_unstack_shares_is_not_mapped(member):
    state = {"x": np.arange(2.0), "dt": 0.5, "p": member}
    step = lw.filter_vmap(lambda s: (s["x"] * s["dt"], s["p"]))
    for each in (step, jax.jit(step), lw.filter_jit(step)):
        moved, phases = each(state)
        assert (moved.tolist(), phases.tolist()) == ([0, 0.5], [member] * 2)


X = jnp.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    "axes",
    [A(None, 1), {"x": None, "s": -1}, tree.mask(A(X, X), lambda a: a.s, 1, None)],
    ids=["instance", "dict", "mask"],
)
def test_axes_go_by_path_so_auto_fields_work(axes):
    double = lw.filter_vmap(lambda a: A(a.x, 2 * a.s), [axes], axes)
    assert_equal(double(A(jnp.ones(5), X)), A(jnp.ones(5), 2 * X))


def test_enums_in_a_prefix_tree():
    state = S([P(jnp.arange(3)), P(jnp.arange(2))], "s")
    for axes in (S([0, None], "s"), tree.mask(state, lambda s: s.x[0], 0, None)):
        assert_equal(lw.filter_vmap(lambda s: s, (axes,), axes)(state), state)


def test_keywords_methods_and_collectives():
    @lw.frozen
    class Counter:
        n: jax.Array

        @lw.filter_vmap(axis_name="rows")
        def share(self, *, extra, unit):
            return (self.n + extra) / jax.lax.psum(self.n, "rows"), unit

    shares, unit = Counter(jnp.array([1.0, 3.0])).share(extra=jnp.ones(2), unit="%")
    assert (shares.tolist(), unit) == ([0.5, 1], "%")
    assert lw.filter_vmap(lambda: jnp.ones(()), axis_size=2)().tolist() == [1, 1]


def test_nested_and_differentiated():
    square = lw.filter_vmap(lw.filter_vmap(lambda a: A(a.x**2, a.s)), 1, 1)
    assert_equal(square(A(X, "s")), A(X**2, "s"))
    gradient = lw.filter_grad(lambda a: square(a).x.sum())(A(X, "s"))
    assert_equal(gradient, A(2 * X, "s"))
    each = lw.filter_vmap(lw.filter_grad(lambda a: (a.x**2).sum()))(A(X, "s"))
    assert_equal(each, gradient)


def test_written_anew_it_traces_once_for_each_choice_of_axes():
    traces = []

    def total(a):
        traces.append(None)
        return a.x.sum()

    totals = [
        lw.filter_jit(lw.filter_vmap(total, (A(axis, None),)))(A(X, "s")).tolist()
        for axis in (0, 0, 1)
    ]
    assert (totals, len(traces)) == ([[3, 12], [3, 12], [3, 5, 7]], 2)


@pytest.mark.parametrize(
    ("options", "given", "error", "message"),
    [
        ({}, A(X, jnp.ones(3)), ValueError, r"a\.s is f32\[3\], but a\.x has 2 rows"),
        ({}, A(X, KEYS[0]), ValueError, r"^a\.s is key.*no axis 0"),
        ({}, [1.0, 2.0], ValueError, "No argument holds an array"),
        ({"in_axes": (0, 0)}, (X, X), ValueError, r"2 entries.* in_axes=\(\(0, 0\),\)"),
        ({"in_axes": {"x": 0}}, {"x": X}, ValueError, r"in_axes=\({'x': 0},\)"),
        ({}, [X, np.array(["a", "b"])], TypeError, r"a\[1\] .* None in in_axes"),
        ({}, S(np.array([2**40]), "s"), ValueError, r"a\.x holds an integer"),
        ({"in_axes": ({"x": 0},)}, A(X, X), ValueError, r"in_axes.*lacks \[0\]\.s"),
        ({"in_axes": (A(0, "a"),)}, A(X, X), ValueError, r"no entry for \[0\]\.s"),
        ({"in_axes": (A(True, 0),)}, A(X, X), TypeError, r"in_axes.*True at \[0\]\.x"),
        ({"out_axes": A(0, None)}, A(X, X), ValueError, r"differs between rows at \.s"),
        ({"out_axes": 2}, A(X, "s"), ValueError, r"\(2, 3\) at \.x.*axis 2"),
    ],
)
def test_errors_name_the_path(options, given, error, message):
    with pytest.raises(error, match=message):
        lw.filter_vmap(lambda a: a, **options)(given)


def test_a_change_that_is_not_returned_is_refused():
    def bump(state):
        state.x += 1
        return state

    state = S(jnp.zeros(2), "s")
    assert lw.filter_vmap(bump)(state).x.tolist() == [1, 1]
    doubled = lw.filter_vmap(lambda state: S(2 * bump(state).x, "s"))(state)
    assert doubled.x.tolist() == [2, 2]
    with pytest.raises(TypeError, match=r"changes state\.x"):
        lw.filter_vmap(lambda state: bump(state).x)(state)


@pytest.mark.parametrize("transform", [lambda f: f, lw.filter_jit])
def test_a_tracer_in_a_plain_object_is_refused(transform):
    with pytest.raises(TypeError, match=r"result\.x.*no pytree"):
        transform(lw.filter_vmap(lambda x: types.SimpleNamespace(x=2 * x)))(X)


def test_a_number_that_is_passed_through_stays_shared_in_a_loop():
    step = lw.filter_vmap(lambda s: s | {"x": s["x"] + s["dt"]})
    state = {"x": jnp.arange(3.0), "dt": 0.5, "on": True, "p": P(jnp.zeros(3, int))}
    last = lw.lax.fori_loop(0, 2, lambda _, s: step(s), state)
    assert last["x"].tolist() == step(step(state))["x"].tolist() == [1, 2, 3]
    assert (np.shape(last["dt"]), np.shape(last["on"])) == ((), ())


def test_a_counter_that_would_get_its_axis_in_a_loop_is_refused_with_a_repair_that_works():
    def run(zero):
        batch = lw.filter_vmap(lambda x: {"x": x, "n": zero})(jnp.arange(2))
        step = lw.filter_vmap(lambda s: s | {"n": s["n"] + s["x"]})
        return lw.lax.fori_loop(0, 3, lambda _, s: step(s), batch)["n"].tolist()

    with pytest.raises(TypeError, match=r"(?s)\['n'\]: shape differs.*jnp.asarray\(0\)"):
        run(0)
    assert run(jnp.asarray(0)) == [0, 3]


@lw.define
class Gain:
    w: object

    def __call__(self, x):
        TRACES.append(None)
        return self.w * x

    @lw.filter_vmap(in_axes=(None, 0))
    def each(self, x):
        return self.w * x

    @lw.filter_jit
    @lw.filter_vmap(in_axes=(None, 0))
    def compiled(self, x):
        return self.w * x


TRACES = []


@pytest.mark.parametrize("callable_of", [lambda m: m, lambda m: m.__call__])
def test_a_mapped_model_compiles_once_and_is_never_stale(callable_of):
    TRACES.clear()
    model = Gain(jnp.float32(1))
    kept = lw.filter_jit(lw.filter_vmap(callable_of(model)))
    for w in (2, 3):
        model.w = jnp.float32(w)
        anew = lw.filter_jit(lw.filter_vmap(callable_of(model)))
        assert kept(jnp.ones(2)).tolist() == anew(jnp.ones(2)).tolist() == [w, w]
    assert len(TRACES) == 1


@pytest.mark.parametrize("copier", COPIERS)
def test_it_is_copied_and_pickled_with_its_options(copier):
    model = Gain(jnp.float32(2))
    for function in (model.each, model.compiled, lw.filter_vmap(model)):
        assert_equal(copier(function)(X), 2 * X)
    across = lw.filter_vmap(jnp.sum, in_axes=1)
    for function in (across, lw.filter_jit(across)):
        assert_equal(copier(function)(X), X.sum(0))
    assert copier(Gain.each) is Gain.each
    assert not private_modules(pickle.dumps((across, lw.filter_vmap(model))))


def add_to_self(self, x):
    self.x = self.x + x
    return x


def test_a_method_works_on_a_copy_of_its_model():
    @lw.define
    class Total:
        x: object
        add = add_to_self

    total = Total(1.0)
    with pytest.raises(TypeError, match=r"changes self\.x, but only on a copy"):
        lw.filter_vmap(total.add)(X)
    assert total.x == 1


@pytest.mark.parametrize("transform", [lambda f: f, lw.filter_jit])
def test_a_plain_object_is_not_left_with_a_tracer(transform):
    class Total:
        add = add_to_self

    total = Total()
    total.x = 1.0
    with pytest.raises(TypeError, match=r"at self\.x.*Total is no pytree"):
        transform(lw.filter_vmap(total.add))(X)
    assert total.x == 1


@pytest.mark.parametrize("gravity", [jnp.float32(9.8), jnp.ones(2)])
def test_a_shared_array_is_sent_to_in_axes(gravity):
    def fall(speed, gravity):
        return speed - gravity

    with pytest.raises(ValueError, match=r"gravity is .* with None in in_axes"):
        lw.filter_vmap(fall)(jnp.zeros(3), gravity)
    fallen = lw.filter_vmap(fall, (0, None))(jnp.zeros(3), gravity)
    np.testing.assert_allclose(fallen[2], -gravity, rtol=1e-6)


def test_an_axis_size_that_does_not_fit_names_the_argument():
    with pytest.raises(ValueError, match=r"axis_size is 2, but state\['x'\] has 3 rows"):
        lw.filter_vmap(lambda state: state, axis_size=2)({"x": jnp.zeros(3)})


@pytest.mark.skipif(
    jax.__version_info__ < (0, 10, 2), reason="jax.vmap of jnp.where refuses such rows"
)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_rows_are_split_alike_over_an_explicit_mesh(transform):
    def row(x, offsets):
        phase = P.where(x > 1, P.B, P.A)
        return phase.lookup({P.B: x}, default=-1.0) + offsets.sum(), P.A

    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.arange(4.0), jax.P("x"))
        values, phases = transform(lw.filter_vmap(row, (0, -1)))(x, np.ones((2, 4)))
    assert values.tolist() == [1, 1, 4, 5]
    assert phases.value.sharding.spec == jax.P("x")


each_transform = pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lw.filter_jit])


@each_transform
@pytest.mark.parametrize("number", [0.5, 3, True, np.float64(0.1)], ids=repr)
@pytest.mark.parametrize(
    "function",
    [
        lambda e: 2 * e["dt"],
        lambda e: e["dt"],
        lambda e: {"reward": 2 * e["dt"]},
        lambda e: [e["dt"] > 0],
        lambda e: [1.5],
        lambda e: S(1, "s"),
    ],
)
def test_a_sum_over_rows_counts_each_row(function, number, transform):
    envs = {"x": jnp.zeros(4), "dt": number, "on": True}
    [found] = jax.tree.leaves(transform(lw.filter_vmap(function))(envs))
    [one] = jax.tree.leaves(function(envs))
    assert float(found.sum()) == pytest.approx(4 * one)


@each_transform
def test_settings_and_numbers_in_their_own_place_stay_shared(transform):
    state = {"x": jnp.zeros(4), "dt": np.float64(0.5), "s": S(2, "s"), "n": 3}
    step = lw.filter_vmap(lambda s: s | {"depth": 7, "width": s["n"]})
    shapes = jax.tree.map(np.shape, transform(step)(state))
    assert shapes == jax.tree.map(np.shape, state) | {"depth": (), "width": ()}


def test_a_counter_in_a_data_field_gets_the_axis():
    batch = lw.filter_vmap(lambda x: [x, S(0, "s")])(jnp.arange(2))
    step = lw.filter_vmap(lambda s: [s[0], S(s[1].x + s[0], "s")])
    assert lw.lax.fori_loop(0, 3, lambda _, s: step(s), batch)[1].x.tolist() == [0, 3]


def test_numpy_leaves_that_are_not_touched_stay_exact():
    times = 1700000001.0 + np.arange(6).reshape(2, 3)
    same, constant = lw.filter_vmap(lambda t: (t, times[0]), 1, 0)(times)
    assert (same.tolist(), constant.tolist()) == (times.T.tolist(), [times[0].tolist()] * 3)
    assert not np.shares_memory(same, times)
    with pytest.raises(TypeError, match="is a masked array"):
        lw.filter_vmap(lambda _: np.ma.array([1.0], mask=True))(times)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_ref_is_mapped(transform):
    def bump(ref):
        ref[...] += 1
        return ref[...].sum()

    ref = jax.new_ref(X)
    assert transform(lw.filter_vmap(bump))(ref).tolist() == (X + 1).sum(1).tolist()
    assert_equal(ref[...], X + 1)
