import collections
import enum
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.testing import assert_equal
from tests.foreign import each_library, network
from tests.support import A, P, S, counted


@lw.define
class Scale:
    factor: object

    def __call__(self, x):
        return self.factor * x

    @lw.filter_jit
    def apply(self, x, unit="m"):
        """Scale x."""
        return self.factor * x, unit

    @lw.filter_jit(donate_argnames="x")
    def consume(self, x):
        return self.factor * x


@lw.filter_jit
def double(x):
    return 2 * x


@each_library
def test_statics_pass_in_and_out(cls):
    function, traces = counted(lambda net, *, extra: (net, extra), lw.filter_jit)
    for w in (1.0, 2.0):
        assert_equal(function(network(cls, w), extra=[len, 3]), (network(cls, w), [len, 3]))
    assert len(traces) == 1


def test_statics_follow_the_rules_of_static_fields():
    function, traces = counted(lambda x, s: x * s, lw.filter_jit)
    values = [2, 2.0, 2, True, float("nan"), float("nan")]
    assert [str(function(jnp.int8(100), s)) for s in values] == [
        "-56",
        "200.0",
        "-56",
        "100",
        "nan",
        "nan",
    ]
    assert len(traces) == 4


def test_a_mutable_static_is_never_stale():
    function, values = lw.filter_jit(lambda values: len(values)), {1}
    assert function(values) == 1
    values.add(2)
    assert function(values) == 2


def test_the_keys_of_a_dict_need_no_order():
    Unit = enum.Enum("Unit", "M KM")
    scale = lw.filter_jit(lambda x, by: {unit: x * factor for unit, factor in by.items()})
    found = scale(jnp.ones(()), {Unit.KM: 1000, Unit.M: jnp.ones(())})
    assert list(found.items()) == [(Unit.KM, 1000), (Unit.M, 1)]


def test_dicts_and_keywords_keep_the_callers_order():
    stacked = lw.filter_jit(lambda d: jnp.stack(list(d.values())))
    by_name = lw.filter_jit(lambda **d: jnp.stack(list(d.values())))
    for names in ("ba", "ab", "ba"):
        d = {name: jnp.float32(ord(name)) for name in names}
        assert stacked(d).tolist() == by_name(**d).tolist() == list(map(ord, names))


def test_named_keywords_in_another_order_share_the_code():
    traces = []
    function = lw.filter_jit(lambda a, b: traces.append(None) or a - b)
    assert [function(a=3, b=1), function(b=1, a=3), len(traces)] == [2, 2, 1]


def test_instances_and_methods_trace_their_arrays():
    scale = Scale(jnp.float32(2))
    wrapped, method = lw.filter_jit(scale), lw.filter_jit(scale.__call__)
    outer = lw.filter_jit(lambda f: f(jnp.float32(1)))
    for factor in (2, 3):
        scale.factor = jnp.float32(factor)
        assert wrapped(1) == method(1) == outer(wrapped) == factor
        assert (
            scale.apply(1) == Scale.apply(scale, 1) == outer(scale.apply) == (factor, "m")
        )


def test_metadata_and_pickling():
    assert double.__name__ == "double"
    assert list(inspect.signature(Scale(1).apply).parameters) == ["x", "unit"]
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(pickle.dumps(Scale(2).apply))(3) == (6, "m")
    assert pickle.loads(pickle.dumps(lw.filter_jit(Scale(2))))(3) == 6


@pytest.mark.parametrize("options", [{"donate_argnums": 1}, {"donate_argnames": "state"}])
@pytest.mark.parametrize("by_name", [False, True])
def test_donation(options, by_name):
    step = lw.filter_jit(lambda dt, state: [state[0] + dt, *state[1:]], **options)
    dt, state = jnp.ones(2), [jnp.ones(2), "text", P.A, P.A]
    result = step(dt, state=state) if by_name else step(dt, state)
    assert_equal(result, [jnp.full(2, 2.0), "text", P.A, P.A])
    assert (dt.is_deleted(), state[0].is_deleted()) == (False, True)


def test_donation_in_a_method():
    scale, x = Scale(jnp.ones(2)), jnp.ones(2)
    scale.consume(x)
    assert (scale.factor.is_deleted(), x.is_deleted()) == (False, True)


@pytest.mark.parametrize(
    "options", [{"donate_argnums": 1}, {"donate_argnums": -1}, {"donate_argnames": "y"}]
)
def test_donating_an_unknown_argument_is_refused(options):
    with pytest.raises(ValueError, match="donate_arg"):
        lw.filter_jit(lambda x: x, **options)


def test_lower():
    scale = Scale(jnp.float32(2))
    lowered = scale.apply.lower(jax.ShapeDtypeStruct((), np.float32), unit="km")
    assert "multiply" in lowered.as_text()
    compiled = lowered.compile()
    assert compiled(jnp.float32(3), unit="km") == (6, "km")
    with pytest.raises(TypeError, match="'km' != 'm'"):
        compiled(jnp.float32(3), unit="m")


def test_it_composes_with_jax():
    assert jax.vmap(jax.grad(double))(jnp.ones(2)).tolist() == [2, 2]
    assert jax.jit(double)(1.0) == 2


def test_explain_names_the_cause_of_each_retrace(caplog):
    function = lw.filter_jit(lambda state, n: state.x, explain=True)
    one = jnp.ones(2)
    calls = [
        ((S(one, "a"), 1), None),
        ((S(2 * one, "a"), 1), None),
        ((S(one, "b"), 1), "state.s: static value differs: 'a' != 'b'"),
        ((S(jnp.ones(3), "a"), 1), "state.x: shape differs: f32[2] != f32[3]"),
        ((S(one, "b"), 1.0), "n: static value differs: 1 != 1.0"),
        ((S(jnp.full(2, 1.0), "b"), 1.0), "state.x: dtype differs: one is weakly typed"),
        ((A(one, "b"), 1.0), "state: type differs: S != A"),
    ]
    for arguments, expected in calls:
        caplog.clear()
        function(*arguments)
        assert len(caplog.messages) == (expected is not None)
        if expected:
            [_, cause] = caplog.messages[0].splitlines()
            assert expected in cause


@pytest.mark.parametrize(
    "wide", [np.array([0, 2**40 + 1]), np.int64(-(2**31) - 1), np.uint64([2**32])]
)
def test_integers_that_jax_wraps_around_are_refused_at_any_call(wide):
    function = lw.filter_jit(lambda batch: batch["time"])
    assert not function({"time": wide * 0}).any()
    with pytest.raises(ValueError, match=r"batch\['time'\] holds an integer.*x64"):
        function({"time": wide})
    with pytest.raises(ValueError, match=r"In <lambda>, result\[1\] holds"):
        lw.filter_jit(lambda: (0, wide))()
    with jax.enable_x64(True):
        assert function({"time": wide}).tolist() == wide.tolist()


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit, jax.grad])
def test_wide_integers_are_refused_only_if_the_function_reads_them(outer):
    traces = []
    batch = {"id": np.array([2**40]), "rows": np.arange(2), "time": np.array([2**41])}

    def call(name, x):
        def total(label, batch):
            traces.append(label)
            return x * batch[label].sum()

        jitted = lw.filter_jit(total)
        return jitted(name, batch) + jitted(name, batch)

    assert outer(lambda x: call("rows", x))(1.0) == 2
    assert traces == ["rows"]
    with pytest.raises(ValueError, match=r"batch\['time'\] holds an integer"):
        outer(lambda x: call("time", x))(1.0)


def test_integers_at_the_limits_of_32_bits_pass():
    given = [np.array([-(2**31), 2**31 - 1]), np.uint64([2**32 - 1]), np.zeros(0, int)]
    assert [x.tolist() for x in lw.filter_jit(lambda x: x)(given)] == [
        x.tolist() for x in given
    ]


class History(list):
    pass


@pytest.mark.parametrize("container", [collections.deque, History])
def test_a_container_that_hides_its_arrays_from_jax_is_named(container):
    hidden, first = container([jnp.ones(2)]), lw.filter_jit(lambda items: items[0])
    cause = f"JAX does not look into a {container.__name__}.\n.* plain list"
    with pytest.raises(lw.StaticFieldError, match=rf"at items .*{cause}"):
        first(hidden)
    with pytest.raises(lw.StaticFieldError, match=rf"A\.s .*{cause}"):
        first([A(1.0, hidden)])
    assert first(list(hidden)).tolist() == [1, 1]
