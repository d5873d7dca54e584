"""The unconstrained maps. The oracles are the definitions of the domains, and autodiff."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.special import gammainc

import leafwise as lw
from leafwise import domains
from tests.domains.members import CASES, declaring

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def raveled(case, value, **options):
    return lw.ravel(case.model(value), unconstrained=True, **options)


@each_case
@settings(max_examples=8)
@given(st.sampled_from([(), (3, 2)]), st.integers(0, 1000))
def test_a_stack_of_vectors_gives_valid_doubles_and_comes_back(case, stack, seed):
    if case is CASES["own"]:
        stack = (2,)  # It runs in JAX, which compiles each step for each shape.
    start = np.broadcast_to(case.member, stack + case.member.shape)
    vector, structure = raveled(case, start)
    assert len(set(structure.names)) == vector.size == case.entries(start).size
    np.testing.assert_allclose(
        structure.unravel(vector).value, start, 0, 1e-14, strict=True
    )
    vectors = np.random.default_rng(seed).normal(size=(2, vector.size))
    batch, log_dets = structure.unravel(vectors).value, structure.log_det(vectors)
    assert all(case.holds(each, 1e-12) for each in batch.reshape(-1, *case.member.shape))
    for row, value, log_det in zip(vectors, batch, log_dets, strict=True):
        np.testing.assert_allclose(structure.unravel(row).value, value, 1e-13, strict=True)
        np.testing.assert_allclose(structure.log_det(row), log_det, strict=True)
        again = structure.unravel(structure.ravel(case.model(value))).value
        np.testing.assert_allclose(again, value, 1e-9, 1e-12)


@each_case
def test_in_float32_under_every_transform(case):
    """One compiled program checks the Jacobian, the inverse, and the far corners."""
    start = np.stack([case.member] * 2)
    vector, structure = raveled(case, jnp.asarray(start))

    def entries(x):
        value = structure.unravel(x).value
        if case is not CASES["unit_vector"]:
            return case.entries(value).ravel()
        # The length counts by its quantile in the chi distribution.
        return jnp.append(value, gammainc(2.0, (x.reshape(2, 4) ** 2).sum(-1) / 2))

    @jax.jit
    @jax.vmap
    def measure(x):
        model = structure.unravel(x)
        slopes = jax.jacrev(entries)(x)
        return (
            model.value,
            structure.ravel(model),
            slopes,
            *jax.value_and_grad(structure.log_det)(x),
        )

    rng = np.random.default_rng(0)
    near = np.vstack([vector, rng.uniform(-1, 1, (7, vector.size))]).astype("f4")
    values, back, slopes, log_dets, _ = map(np.asarray, measure(near))
    np.testing.assert_allclose(values[0], start, 1e-5, 1e-6)
    exact = raveled(case, start)[1]
    np.testing.assert_allclose(values, exact.unravel(near.astype(float)).value, 1e-5, 1e-5)
    np.testing.assert_allclose(back, [exact.ravel(case.model(v)) for v in values], 0, 1e-4)
    volumes = np.log(np.linalg.svd(slopes.astype(float), compute_uv=False)).sum(axis=-1)
    np.testing.assert_allclose(log_dets, volumes, 0, 1e-3)

    corners = rng.choice([-30, 0, 30], (64, vector.size)).astype("f4")
    corners[:3] = [[-30], [0], [30]]
    for far in np.split(corners, 8):
        values, _, *others = map(np.asarray, measure(far))
        assert all(np.isfinite(each).all() for each in (values, *others))
        assert all(case.holds(each, 1e-5) for pair in values for each in pair)


@each_case
def test_the_structure_is_as_any_other(case):
    vector, structure = raveled(case, case.member)
    assert (
        structure == raveled(case, case.member)[1] != lw.ravel(case.model(case.member))[1]
    )
    assert not np.isfinite(list(structure.bounds())).any()
    assert structure.slices == {".value": slice(0, vector.size)}
    restored = copy.deepcopy(structure)
    np.testing.assert_allclose(restored.unravel(vector).value, case.member, 0, 1e-14)


@pytest.mark.parametrize(
    ("domain", "shape", "size"),
    [
        (domains.simplex, (1,), 0),
        (domains.positive_definite, (1, 1), 1),
        (domains.correlation, (1, 1), 0),
        (domains.increasing, (1,), 1),
        (domains.unit_vector, (1,), 1),
        (domains.simplex, (0, 3), 0),
    ],
)
def test_the_smallest_members(domain, shape, size):
    vector, structure = lw.ravel(declaring(domain)(np.ones(shape)), unconstrained=True)
    assert vector.size == len(structure.names) == size
    np.testing.assert_array_equal(
        structure.unravel(vector).value, np.ones(shape), strict=True
    )
    assert np.isfinite(structure.log_det(vector))
    assert pickle.loads(pickle.dumps(domain)) is domain


@pytest.mark.parametrize(
    ("options", "value", "cause"),
    [
        ("simplex", [[0.5, 0.5], [0.5, 0.501]], r"\[1\] does not sum to one.*0\.501"),
        ("simplex", [1.5, -0.5], " has a negative entry"),
        ("simplex", [1.0, 0.0], " is on the edge"),
        ("simplex", [np.nan, 1.0], " is not finite"),
        ("simplex", 1.0, r" has the shape \(\)"),
        ("positive_definite", [[1, 0.5], [0, 1]], " is not symmetric"),
        ("positive_definite", [[1e10, 2], [2, 1e-10]], " has a negative eigenvalue"),
        ("positive_definite", [[1, 0], [0, -1e-9]], " has a negative eigenvalue"),
        ("positive_definite", [[2, 2], [2, 2]], " is on the edge"),
        ("positive_definite", np.ones((2, 3)), r" has the shape \(2, 3\).*\(n, n\)"),
        ("correlation", [[2, 0], [0, 1]], " lacks ones"),
        ("correlation", [[1, -1], [-1, 1]], " is on the edge"),
        ("correlation", [[1, 1, 0], [1, 1, 0], [0, 0, 1]], " is on the edge"),
        ("increasing", [0, 2, 1], " has an entry below"),
        ("increasing", [0, 1, 1], " is on the edge"),
        ("unit_vector", [1, 1], " does not have length one"),
        ("own", [[0, 0], [1, 1]], r"\[1\] does not come back.*Disc"),
        ({"bounds": (0, None)}, [1, -1], r"\[1\] is below its lower bound"),
        ({"bounds": (None, 0)}, 1, " is above its upper bound"),
        ({"bounds": (0.1, 0.7)}, 0.1, " is on the edge of its bounds"),
        ({"bounds": (0.1, 0.7)}, 0.7, " is on the edge of its bounds"),
    ],
)
def test_a_start_that_is_not_inside_is_refused(options, value, cause):
    options = CASES[options].options if isinstance(options, str) else options
    starts = [np.array(value, dtype) for dtype in "fd"]
    for start in starts + ([float(value)] if np.isscalar(value) else []):
        model = declaring(**options)(start)
        assert model.value is start
        with pytest.raises(ValueError, match=rf"^\.value{cause}"):
            lw.ravel(model, unconstrained=True)
        assert lw.ravel(model)[0].size == np.size(value)


def test_what_no_map_can_do_is_refused():
    inner = declaring(domains.simplex)
    for model, message in [
        (inner(np.array([1, 0], "i4")), r"\.value is int32"),
        (declaring(bounds=(0, 1))(0.5j), r"\.value is complex"),
        (declaring("simplex")(np.ones(1)), r"domain of \.value is 'simplex'"),
        (declaring(bounds=(0, 0.6))(inner(np.ones(2) / 2)), r"\.value\.value has a domain"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            lw.ravel(model, unconstrained=True)


@pytest.mark.parametrize("size", [3, 7, 100_000])
def test_a_simplex_within_rounding_is_inside(size):
    weights = np.random.default_rng(0).uniform(0.1, 1, size).astype("f4")
    weights /= weights.sum()
    vector, structure = raveled(CASES["simplex"], weights.astype(float))
    np.testing.assert_allclose(structure.unravel(vector).value, weights, 1e-6)
    assert raveled(CASES["simplex"], weights)[0].dtype == np.float32


def test_names_and_maps_of_a_whole_model():
    model = {
        "rate": declaring(bounds=(0, None))([np.e, 1.0]),
        "rows": declaring(domains.simplex)(np.full((2, 3), 1 / 3, "f4")),
        "share": declaring(bounds=(0, 4))(1.0),
        "shift": 7.0,
    }
    vector, structure = lw.ravel(model, unconstrained=True)
    assert structure.names == [
        "['rate'].value[0]",
        "['rate'].value[1]",
        *(f"['rows'].value[{row}]<{n}>" for row in (0, 1) for n in (0, 1)),
        "['share'].value",
        "['shift']",
    ]
    np.testing.assert_allclose(vector, [1, 0, 0, 0, 0, 0, -np.log(3), 7], 1e-6)
    inside = jax.jit(lambda m: lw.ravel(m, unconstrained=True)[0])(model)
    np.testing.assert_allclose(inside, vector, 1e-6)
    assert lw.ravel(model)[1].log_det(np.ones((4, 10))).tolist() == [0] * 4


def test_whole_members_can_be_held():
    start = np.array([[1, 0, 0], [0.2, 0.3, 0.5]], "f4")  # A held row may be on the edge.
    rows = np.array([[False] * 3, [True] * 3])
    vector, structure = raveled(CASES["simplex"], start, free={"value": rows})
    assert structure.names == [".value[1]<0>", ".value[1]<1>"]
    np.testing.assert_allclose(structure.unravel(0 * vector).value, [start[0], [1 / 3] * 3])
    assert structure.log_det(0 * vector) == pytest.approx(-3 * np.log(3))
    with pytest.raises(ValueError, match=r"only some entries of \.value"):
        raveled(CASES["simplex"], start, free={"value": start > 0})


@pytest.mark.exhaustive  # The guide wraps one in every run.
def test_a_numpyro_transform_as_a_domain():
    distributions = pytest.importorskip("numpyro.distributions")
    transform = distributions.biject_to(distributions.constraints.corr_cholesky)

    class Factor(domains.Domain):
        def constrain(self, x):
            return transform(x)

        def unconstrain(self, value):
            return transform.inv(value)

        def log_det(self, x):
            return transform.log_abs_det_jacobian(x, transform(x))

    start = np.array([[1, 0], [0.6, 0.8]], "f4")
    vector, structure = lw.ravel(declaring(Factor())(start), unconstrained=True)
    assert structure.names == [".value<0>"]
    np.testing.assert_allclose(vector, [np.arctanh(0.6)], 1e-6)
    assert jax.jit(structure.log_det)(vector) == pytest.approx(np.log(0.64), rel=1e-5)


@pytest.mark.exhaustive  # The mixture example is sampled in every run.
def test_draws_through_blackjax_have_the_known_moments():
    blackjax = pytest.importorskip("blackjax")
    counts, freedom = np.array([2.0, 3, 5]), 6
    scale = np.array([[0.5, 0.2], [0.2, 0.25]])
    start = [
        declaring(domains.simplex)(jnp.ones(3) / 3),
        declaring(domains.positive_definite)(jnp.eye(2)),
        declaring(domains.unit_vector)(jnp.array([1.0, 0, 0])),
    ]
    vector, structure = lw.ravel(start, unconstrained=True)

    def log_density(x):
        weights, matrix, direction = (each.value for each in structure.unravel(x))
        dirichlet = (counts - 1) @ jnp.log(weights)
        wishart = (freedom - 3) * jnp.log(jnp.linalg.det(matrix))
        wishart -= jnp.sum(np.linalg.inv(scale) * matrix)
        return dirichlet + wishart / 2 + 2 * direction[2] + structure.log_det(x)

    sampler = blackjax.hmc(log_density, 0.12, jnp.ones(vector.size), 9)

    def step(state, key):
        state, _ = sampler.step(key, state)
        return state, state.position

    @jax.jit
    def sample(key):
        return jax.lax.scan(step, sampler.init(vector), jax.random.split(key, 20_000))[1]

    draws = structure.unravel(sample(jax.random.key(0)))
    weights, matrices, directions = (np.asarray(each.value) for each in draws)
    for found, known in [
        (weights, scipy.stats.dirichlet(counts)),
        (matrices, scipy.stats.wishart(freedom, scale)),
    ]:
        np.testing.assert_allclose(found.mean(axis=0), known.mean(), rtol=0.03)
        np.testing.assert_allclose(found.var(axis=0), known.var(), rtol=0.1)
    # The mean of a von Mises-Fisher distribution.
    np.testing.assert_allclose(
        directions.mean(0), [0, 0, 1 / np.tanh(2) - 1 / 2], atol=0.03
    )


@each_case
def test_under_the_strict_modes(case):
    vector, structure = raveled(case, case.member.astype("f4"))

    def both(x):
        return structure.unravel(x).value, structure.log_det(x)

    batch = jax.ShapeDtypeStruct((2, vector.size), "f4")
    strict = jax.numpy_dtype_promotion("strict")
    with strict, jax.numpy_rank_promotion("raise"), jax.enable_x64(True):
        value, log_det = jax.eval_shape(both, batch)
    assert (value.dtype, log_det.dtype, log_det.shape) == ("f4", "f4", (2,))
