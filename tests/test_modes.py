"""Every public operation under each of JAX's modes: the same result, or JAX's own error.

A row makes its inputs first, since making an array is itself a transfer. It then gives the
call to make under the mode.
"""

import contextlib
import dataclasses
import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import domains, lax, optimize, tree
from leafwise.testing import assert_equal
from tests.support import A, Layer, Lazy, P, S, model

MODES = {
    "disable_jit": jax.disable_jit,
    "x64": lambda: jax.enable_x64(True),
    "debug_nans": lambda: jax.debug_nans(True),
    "checking_leaks": jax.checking_leaks,
    "strict_dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "strict_ranks": lambda: jax.numpy_rank_promotion("raise"),
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
}

# Every setting compiles anew, so modes are tried together. The sweep tries them singly.
# The checks only add refusals, so what passes under all of them passes under each.
CHECKS = ["debug_nans", "checking_leaks", "strict_dtypes", "strict_ranks", "transfer_guard"]
SETTINGS = [
    pytest.param(["disable_jit", "x64"], id="eager x64"),
    pytest.param(CHECKS, id="checks"),
    *(pytest.param([mode], id=mode, marks=pytest.mark.exhaustive) for mode in MODES),
]

NO_OPERATIONS = {
    "an exception or a warning": {"LeafwiseWarning", "StaticFieldError"},
    "an enum of options": {"FieldType", "PyTreeType"},
    "a module": {"codegen", "domains", "lax", "tree"},
    "a protocol": {"Domain"},
}


@dataclasses.dataclass
class Row:
    names: list[str]
    prepare: object
    plain_jax: object
    """The same in JAX alone. If a mode refuses that, it may refuse the row."""
    rtol: float
    makes_arrays: bool
    """It makes JAX arrays of host data, so their dtypes follow x64."""


ROWS = {}


def row(names, *, cases=None, plain_jax=None, rtol=0.0, makes_arrays=False):
    """Add a row for the public `names`, or one row for each of `cases`."""

    def add(prepare):
        for label, case in (cases or {"": None}).items():
            bound = functools.partial(prepare, case) if cases else prepare
            title = f"{prepare.__name__} {label}".strip()
            ROWS[title] = Row(names.split(), bound, plain_jax, rtol, makes_arrays)

    return add


# Classes and wrappers


@row("define frozen frozen_static field static auto replace")
def classes():
    x = jnp.ones(2)

    def call():
        @lw.frozen_static
        class Unit:
            name: str = "m"

        @lw.frozen
        class Part:
            x: object = lw.field()
            unit: Unit = lw.static(default=Unit())

        @lw.define
        class Whole:
            parts: list = lw.auto()

        whole = jax.jit(lambda whole: whole)(Whole([Part(x), "text"]))
        part = lw.replace(whole.parts[0], unit=Unit("km"))
        return part.x, part.unit.name, whole.parts[1], part == Part(x, Unit("km"))

    return call


@row("array", makes_arrays=True)
def defaults():
    x = jnp.ones(2)

    def call():
        @lw.define
        class Defaults:
            number: object = lw.array(default=0.5)
            numbers: object = lw.array(default=[1, 2])
            array: object = x

        return jax.tree.leaves(Defaults())

    return call


@row("register_fieldz register_generic codegen_pytree_functions")
def other_classes():
    x = jnp.ones(2)

    def call():
        classes = [dataclasses.make_dataclass("C", ["x", "s"]) for _ in range(2)]
        lw.register_fieldz(classes[0], meta_fields=["s"])
        lw.register_generic(classes[1], ["x"], ["s"])
        results = jax.jit(lambda each: each)([cls(x, "s") for cls in classes])
        functions = tree.codegen_pytree_functions(classes[0], ["x"], ["s"])
        return list(map(vars, results)), functions.flatten(results[0])[0]

    return call


@row("partial Partial PyTreeProxy prelude")
def wrappers():
    x, plain = jnp.ones(2), dataclasses.make_dataclass("Plain", ["x", "s"])
    method = lw.pack(x).unpack

    @jax.jit
    def use(add, proxy, method):
        return add(proxy.x) + method() if proxy.s == "s" else None

    return lambda: use(lw.partial(jnp.add, x), lw.PyTreeProxy(plain(x, "s")), method)


# Editing, comparing and printing


@row("update apply mask find")
def editing():
    m = model()
    selectors = [
        lambda m: [layer.w for layer in m.layers if layer.activation == "relu"],
        lambda m: m.layers[0].w,
        lambda m: jax.tree.leaves(m.layers),
        tree.find(Layer, lambda layer: layer.w),
    ]
    return lambda: [
        (
            tree.update(m, each, m.rate),
            tree.apply(m, each, jnp.negative),
            tree.mask(m, each),
        )
        for each in selectors
    ]


def all_kinds(x):
    bfloat = jnp.full(2, x, jnp.bfloat16)
    return A([jnp.full(2, x), bfloat, jnp.int8(x), jax.random.key(int(x)), P(int(x))], x)


@row("equal diff Difference")
def comparing():
    a, same, b = all_kinds(1.0), all_kinds(1.0), all_kinds(2.0)
    nan, frozen = jnp.full(2, np.nan), model()
    return lambda: [
        (tree.equal(a, same), tree.equal(a, b, atol=0.5), tree.equal(nan, nan)),
        (a == same, a == b, hash(frozen)),
        list(map(str, tree.diff(a, b))),
    ]


@row("summary")
def printing():
    value = all_kinds(1.0), model(), P(jnp.arange(2))
    return lambda: (repr(value), str(tree.summary(value)))


@row("partition combine partition_leaves combine_leaves AuxData is_data is_leaf")
def partitioning():
    value = [all_kinds(1.0), "text"]
    leaves = jax.tree.leaves(value)
    return lambda: [
        tree.combine(*tree.partition(value)),
        tree.combine_leaves(*tree.partition_leaves(leaves)),
        [(lw.is_data(leaf), tree.is_leaf(leaf)) for leaf in leaves],
    ]


# Vectors


def few():
    return [jnp.ones(2), jnp.ones((), jnp.bfloat16), jnp.arange(2), jnp.array(True), 0.5]


TREES = {
    "few": lambda: [few(), P.B, jax.random.key(0), "text", np.ones(2, "f4")],
    "none": lambda: ["text"],
    "many": lambda: [jnp.full(2, 1.0 * n) for n in range(30)],
    "varied": lambda: jax.device_put([np.ones(n, "f4") for n in range(30)]),
    "committed": lambda: [
        jax.device_put(leaf, jax.devices()[n % 2]) for n, leaf in enumerate(few())
    ],
}


@row("ravel Structure", cases=TREES, makes_arrays=True)
def raveling(make):
    value = make()

    def call():
        vector, structure = lw.ravel(value)
        return structure.unravel(vector), structure.ravel(value), [*structure.bounds()]

    return call


@row("pack Packed", cases=TREES, makes_arrays=True)
def packing(make):
    value = make()
    return lambda: lw.pack(value).unpack()


@row("Structure", cases={"few": 2, "many": 30})
def gradient_of_unravel(count):
    vector, structure = lw.ravel([jnp.ones(2)] * count)
    pull = jax.jit(lambda x: jax.vjp(structure.unravel, x)[1](structure.unravel(x))[0])
    return lambda: pull(vector)


@lw.frozen
class Constrained:
    weights: object = lw.array(domain=domains.simplex)
    covariance: object = lw.array(domain=domains.positive_definite)
    correlation: object = lw.array(domain=domains.correlation)
    knots: object = lw.array(domain=domains.increasing)
    direction: object = lw.array(domain=domains.unit_vector)
    rate: object = lw.array(bounds=(0, None))


@row(
    "simplex positive_definite correlation increasing unit_vector",
    rtol=1e-5,
    makes_arrays=True,
)
def unconstrained():
    pair, matrix = np.float32([0.25, 0.75]), np.float32([[1, 0.5], [0.5, 1]])
    direction, rate = np.float32([0.6, 0.8]), np.float32(2)
    value = jax.device_put(Constrained(pair, matrix, matrix, pair, direction, rate))

    def call():
        vector, structure = lw.ravel(value, unconstrained=True)
        return vector, jax.jit(lambda v: (structure.unravel(v), structure.log_det(v)))(
            vector
        )

    return call


# Checkpoints


@row("")  # Its names are not listed, since the module needs an extra.
def saving():
    pytest.importorskip("safetensors")
    from leafwise import checkpoint

    value = all_kinds(1.0)

    def call():
        with tempfile.TemporaryDirectory() as folder:
            checkpoint.save(path := f"{folder}/state.safetensors", value)
            loaded = checkpoint.load(path, value), checkpoint.load(path)
        return loaded, checkpoint.from_dict(value, checkpoint.to_dict(value))

    return call


# Batches and enums


def rows():
    return [
        {"a": A(jnp.full(2, n, "f4"), "s"), "p": P(n % 3), "k": jax.random.key(n), "n": 3}
        for n in range(10)
    ]


@row("stack unstack concatenate")
def stacking():
    each, batch, x = rows(), tree.stack(rows()), jnp.ones(2)
    return lambda: [
        (tree.stack(each), tree.unstack(batch), tree.unstack(x)),
        lw.filter_jit(lambda batch: tree.unstack(batch))(batch),
        tree.concatenate([batch, batch | {"p": P.A}]),
    ]


@row("take put")
def indexing():
    first, batch = rows()[0], tree.stack(rows())
    mask, index = jnp.arange(10) > 4, jnp.array([3, 1])
    return lambda: [
        [tree.take(batch, i) for i in (1, slice(2, 4), [1], index, mask)],
        [tree.put(batch, i, first) for i in (1, slice(2, 4), index)],
        tree.put(batch | {"p": P.B}, 0, first),
    ]


@row("where select")
def choosing():
    first, batch = rows()[0], tree.stack(rows())
    mask, yes, x = jnp.arange(10) > 4, jnp.array(True), jnp.ones(2)
    return lambda: [
        (tree.where(mask, first, batch, axis=0), tree.where(yes, x, x)),
        tree.select([mask], [first], batch, axis=0),
    ]


@row("filter_vmap")
def mapping():
    batch, x = tree.stack(rows()), jnp.ones(2)
    return lambda: lw.filter_vmap(lambda row, x: (row, x), (0, None))(batch, x)


@row("Enum")
def enums():
    phases, mask, x = P(jnp.arange(10) % 3), jnp.arange(10) > 4, jnp.ones(2)
    entries = A(x, "s"), A(-x, "s")
    return lambda: [
        (P.select([mask], [P.B], P.C), P.where(mask, P.A, P.B)),
        [p.lookup({P.B: entries[0]}, entries[1]) for p in (phases, P.A)],
        Lazy.A.lookup({Lazy.A: x}, x),
        jax.jit(lambda p, x: p.switch({P.A: jnp.negative}, x, default=abs))(P.A, x),
        (phases[1], list(phases), P(phases.value), phases.tolist()),
        jax.jit(lambda p: (p < P.B, p == P.B, p.isin(P.A)))(phases),
    ]


@row("stack put where", plain_jax=lambda s: jnp.stack([0.0, 1.0]), makes_arrays=True)
def python_numbers_and_numpy_arrays():
    batch, last = {"x": np.arange(2.0), "dt": 0.5}, {"x": 1.0, "dt": 0.5}
    first = last | {"x": 0.0}
    return lambda: [
        tree.unstack(tree.stack([first, last])),
        tree.put(batch, 1, last),
        tree.concatenate([tree.take(batch, [0]), tree.take(batch, [1])]),
        tree.where(np.array([False, True]), last, batch),
        P(np.arange(2)).lookup({P.A: first}, last),
    ]


# Transforms and control flow


def state():
    arrays = {
        "w": jnp.float32(3),
        "limit": jnp.float32(9),
        "zero": jnp.int32(0),
        "n": jnp.int32(1),
        "flag": jnp.array(True),
        "mask": jnp.array([True, False]),
        "steps": jnp.arange(2),
    }
    return S({**arrays, "phase": P.B, "unit": "m"}, "s")


def grown(s):
    return S({**s.x, "w": s.x["w"] + s.x["w"]}, s.s)


def grow(s):
    s.x["w"] += s.x["w"]
    s.x["phase"] = P.C
    return s


def loss(s):
    return jnp.sum(s.x["w"] * s.x["w"]), s.s


def on_state(title, name, operation, plain_jax=None):
    """Add a row for a function of `state()`."""
    ROWS[title] = Row(
        [name], lambda: functools.partial(operation, state()), plain_jax, 0.0, False
    )


for title, transformed in {
    "filter_jit": lambda s: lw.filter_jit(lambda s: grown(s))(s),
    "donation": lambda s: lw.filter_jit(lambda s, t: grown(s), donate_argnums=0)(s, s),
    "mutate": lambda s: lw.filter_jit(lambda s: grow(s), mutate=True)(s) and s,
    "mutate with donation": lambda s: (
        lw.filter_jit(lambda s: grow(s), mutate=True, donate_argnums=0)(s) and s
    ),
}.items():
    on_state(title, "filter_jit", transformed)

for name, operation, plain in [
    (
        "filter_grad",
        lw.filter_grad(loss, has_aux=True),
        lambda s: jax.grad(jnp.square)(s.x["w"]),
    ),
    (
        "filter_value_and_grad",
        lw.filter_jit(lw.filter_value_and_grad(loss, has_aux=True)),
        None,
    ),
    (
        "cond",
        lambda s: lax.cond(s.x["flag"], grown, lambda s: s, s),
        lambda s: jax.lax.cond(s.x["flag"], lambda: None, lambda: None),
    ),
    (
        "switch",
        lambda s: lax.switch(s.x["n"], [lambda s: s, grown], s),
        lambda s: jax.lax.switch(s.x["n"], [lambda: None] * 2),
    ),
    (
        "fori_loop",
        lambda s: lax.fori_loop(s.x["zero"], s.x["n"], lambda _, s: grown(s), s),
        lambda s: jax.lax.fori_loop(s.x["zero"], s.x["n"], lambda i, c: c, None),
    ),
    (
        "scan",
        lambda s: lax.scan(lambda s, x: (grown(s), (x, "m")), s, s.x["steps"]),
        lambda s: jax.lax.scan(lambda c, x: (c, x), None, s.x["steps"]),
    ),
    (
        "while_loop",
        lambda s: lax.while_loop(lambda s: s.x["w"] < s.x["limit"], grown, s),
        None,
    ),
    ("first_true_index", lambda s: lax.first_true_index([s.x["mask"], s.x["flag"]]), None),
]:
    on_state(name, name, operation, plain)


# Fits

fit_row = functools.partial(row, rtol=1e-4, makes_arrays=True)


def line(p, x):
    return p["slope"] * x + p["offset"]


def misfit(p, x, y):
    return line(p, x) - y


def squares(p, x, y):
    return jnp.sum(jnp.square(misfit(p, x, y)))


def measurements():
    start = {"slope": jnp.float32(1), "offset": jnp.float32(0.5), "unit": "m"}
    return start, jnp.arange(4.0), jnp.array([1.1, 2.8, 5.1, 7.0])


def outcome(fit):
    assert np.all(fit.success)
    return fit.params, fit.stderr


@fit_row("minimize")
def minimizing():
    start, *data = measurements()
    options = {"bounds": {"slope": (0, 5)}, "errordef": 1}
    return lambda: outcome(optimize.minimize(squares, start, tuple(data), **options))


@fit_row("least_squares FitResult")
def least_squares():
    start, *data = measurements()

    def call():
        fit = optimize.least_squares(misfit, start, tuple(data))
        return outcome(fit), "slope" in str(fit.summary())

    return call


@fit_row("root")
def root():
    start, x, y = measurements()
    data = x[:2], y[:2]

    def call():
        fit = optimize.root(misfit, start, data)
        return fit.params, fit.success

    return call


@fit_row("Problem")
def problem():
    start, *data = measurements()

    def call():
        problem = optimize.Problem(squares, start, tuple(data))
        x = problem.x0
        return [
            (problem.fun(x), problem.jac(x), problem.value_and_grad(x)),
            (problem.hessp(x, x), problem.unravel(x)),
        ]

    return call


@fit_row("curve_fit")
def curve_fit():
    start, x, y = measurements()
    return lambda: outcome(optimize.curve_fit(line, start, x, y, sigma=0.1))


@fit_row("curve_fit")
def curve_fit_of_python_floats_and_numpy_data():
    start, x, y = {"slope": 1.0, "offset": 0.5}, np.arange(4.0), [1.1, 2.8, 5.1, 7.0]

    def call():
        fit = optimize.curve_fit(line, start, x, y)
        return outcome(fit), fit.propagate(line, x)

    return call


@fit_row("curve_fit")
def curve_fit_of_a_batch():
    start, x, y = measurements()
    ys = jnp.stack([y, 2 * y])
    return lambda: outcome(optimize.curve_fit(line, start, x, ys, in_axes=(None, None, 0)))


@fit_row("FitResult")
def propagate():
    start, x, y = measurements()
    fit = optimize.curve_fit(line, start, x, y)
    return lambda: fit.propagate(line, x)


@fit_row("FitResult")
def interval():
    fit = optimize.curve_fit(line, *measurements())
    return lambda: fit.interval(lambda p: p["slope"])


# The matrix


def test_every_public_name_has_a_row_or_a_reason():
    public = {
        name for module in (lw, tree, lax, optimize, domains) for name in module.__all__
    }
    in_rows = {name for each in ROWS.values() for name in each.names}
    assert public == in_rows.union(*NO_OPERATIONS.values())


@functools.cache
def without_a_mode(title):
    return ROWS[title].prepare()()


@contextlib.contextmanager
def under(modes):
    with contextlib.ExitStack() as stack:
        for mode in modes:
            stack.enter_context(MODES[mode]())
        yield


def is_refused_by_jax(each, modes):
    """Tell whether JAX's own function transfers in spite of the guard."""
    if each.plain_jax is None or "transfer_guard" not in modes:
        return False
    s = state()
    try:
        with under(modes):
            each.plain_jax(s)
    except jax.errors.JaxRuntimeError:
        return True
    return False


def widened(leaf):
    is_array = isinstance(leaf, (jax.Array, np.ndarray, np.generic))
    return (
        np.asarray(leaf, float)
        if is_array and jnp.issubdtype(leaf.dtype, np.number)
        else leaf
    )


# These compile dozens of programs in each mode. Every name also has a quicker row.
LONG_ROWS = {
    "raveling varied",
    "packing varied",
    "packing many",
    "gradient_of_unravel many",
}
LONG_ROWS |= {"curve_fit_of_a_batch"}
TITLES = [pytest.param(t, marks=[pytest.mark.exhaustive] * (t in LONG_ROWS)) for t in ROWS]


@pytest.mark.parametrize("modes", SETTINGS)
@pytest.mark.parametrize("title", TITLES)
def test_the_result_is_the_same(title, modes):
    each = ROWS[title]
    if is_refused_by_jax(each, modes):
        modes = [mode for mode in modes if mode != "transfer_guard"]
    expected, call = without_a_mode(title), each.prepare()
    with under(modes):
        found = call()
    if "x64" in modes and each.makes_arrays:
        found, expected = jax.tree.map(widened, (found, expected))
    assert_equal(found, expected, rtol=each.rtol)
    kinds = [list(map(type, jax.tree.leaves(result))) for result in (found, expected)]
    assert kinds[0] == kinds[1]


# Particular modes


@pytest.mark.parametrize("mode", [jax.disable_jit, contextlib.nullcontext])
def test_a_numpy_argument_is_a_jax_array_inside(mode):
    def bump(x):
        x += 1
        return x.at[0].set(0)

    x = np.ones(2)
    with mode():
        assert_equal(lw.filter_jit(bump)(x), jnp.array([0.0, 2.0]))
    assert x.tolist() == [1, 1]


def test_switch_under_x64_with_strict_promotion(x64):
    branches = {P.A: lambda: 1, P.B: lambda: 2, P.C: lambda: 3}
    with jax.numpy_dtype_promotion("strict"):
        assert jax.jit(lambda p: p.switch(branches))(P.B) == 2


def test_mixed_dtypes_are_jaxs_own_error_under_strict_promotion():
    mixed = [{"x": jnp.ones(1, "f4")}, {"x": jnp.ones(1, "i4")}]
    error = getattr(jax.dtypes, "TypePromotionError", ValueError)  # Not in 0.10.0.
    with jax.numpy_dtype_promotion("strict"), pytest.raises(error, match=r"At \['x'\]"):
        tree.stack(mixed)


def test_a_nan_in_a_step_is_jaxs_own_error_and_nothing_is_written():
    def spoil(s):
        s.x["n"] += 1
        s.x["w"] = jnp.log(-s.x["w"])

    s = state()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        lw.filter_jit(spoil, mutate=True)(s)
    assert_equal(s, state())


def test_a_nan_in_a_batch_is_jaxs_own_error():
    nans = jnp.full(40, np.nan)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        tree.unstack(nans)


@pytest.mark.parametrize("count", [1, 2, 30])
@pytest.mark.parametrize(
    "varied", [False, pytest.param(True, marks=pytest.mark.exhaustive)]
)
def test_a_nan_in_a_vector_is_jaxs_own_error(count, varied):
    vector, structure = lw.ravel(
        jax.device_put([np.ones(1 + n * varied) for n in range(count)])
    )
    vector = vector * np.nan
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        structure.unravel(vector)
