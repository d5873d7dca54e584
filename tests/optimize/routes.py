"""Ways in which the data of a fit can change between two calls.

Each route gives the residuals, their `args`, and a function that sets the target.
"""

import contextlib
import dataclasses
import functools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import leafwise as lw

ROUTES = {}
TARGET = SETTINGS = HELPER = None
THIS = sys.modules[__name__]


def route(function):
    ROUTES[function.__name__] = function


def setter(owner, name, make=lambda value: value):
    return lambda value: setattr(owner, name, make(value))


def filler(array):
    return lambda value: array.__setitem__(..., value)


@route
def data_frame_in_args():
    frame = pd.DataFrame({"y": [0.0, 0.0]})
    return (
        lambda a, df: a - df["y"].to_numpy(),
        (frame,),
        lambda v: frame.__setitem__("y", v),
    )


@route
def structured_array():
    table = np.zeros(2, [("y", float), ("label", "U1")])
    return lambda a: a - table["y"], (), filler(table["y"])


@route
def slice_object():
    holder, values = types.SimpleNamespace(), np.arange(100.0)
    return (
        lambda a: a - values[holder.at],
        (),
        setter(holder, "at", lambda v: slice(int(v), int(v) + 1)),
    )


@route
def class_attribute():
    class Settings:
        pass

    return lambda a: a - Settings.target, (), setter(Settings, "target")


@route
def integer_attribute():
    holder = types.SimpleNamespace()
    return lambda a: a - jnp.full(2, holder.n), (), setter(holder, "n", int)


@route
def global_in_a_call():
    class Model:
        def __call__(self, a):
            return a - TARGET

    return Model(), (), setter(THIS, "TARGET", lambda v: np.full(3, v))


@route
def static_field_of_a_global():
    @lw.frozen
    class Settings:
        target: float = lw.static()

    return lambda a: a - SETTINGS.target, (), setter(THIS, "SETTINGS", Settings)


@route
def redefined_jitted_helper():
    def make(value):
        data = np.full(20, value)
        return jax.jit(lambda a: a - data)

    return lambda a: HELPER(a), (), setter(THIS, "HELPER", make)


@route
def in_place_inside_a_jitted_helper():
    data = np.zeros(20)
    helper = jax.jit(lambda a: a - data)
    return lambda a: helper(a), (), filler(data)


@route
def in_place_scalar_array():
    data = np.zeros(())
    return functools.partial(jnp.subtract, data), (), filler(data)


@route
def in_place_in_args():
    data = np.zeros(3, np.float32)
    return jnp.subtract, (data,), filler(data)


@route
def number_inside_a_loop():
    holder = types.SimpleNamespace()
    return (
        lambda a: jax.lax.fori_loop(0, 2, lambda _, c: c - holder.half, a),
        (),
        setter(holder, "half", lambda v: v / 2),
    )


@route
def callback():
    holder = types.SimpleNamespace()

    def read():
        return np.float32(holder.target)

    shape = jax.ShapeDtypeStruct((), np.float32)
    return lambda a: a - jax.pure_callback(read, shape), (), setter(holder, "target")


def _by_rule(attach):
    """Only the derivative knows the target, so the answer is read from the Jacobian."""
    holder = types.SimpleNamespace()
    return lambda a: attach(holder)(a), (), setter(holder, "target")


@route
def custom_jvp_rule():
    def attach(holder):
        function = jax.custom_jvp(lambda a: a - 1)
        function.defjvp(lambda a, t: (a[0] - 1, holder.target * t[0]))
        return function

    return _by_rule(attach)


@route
def custom_vjp_rule():
    def attach(holder):
        function = jax.custom_vjp(lambda a: a - 1)
        function.defvjp(lambda a: (a - 1, None), lambda _, g: (holder.target * g,))
        return function

    return _by_rule(attach)


@route
def carry_of_a_scan_with_a_rule():
    def attach(holder):
        function = jax.custom_jvp(lambda a: a)
        function.defjvp(lambda a, t: (a[0], holder.target * t[0]))

        def step(carry, _):
            return (carry[1], function(carry[0])), None

        # The rule's operand depends on the parameter only from the second step on.
        return lambda a: jax.lax.scan(step, (jnp.zeros(()), a), length=2)[0][1] - 1

    return _by_rule(attach)


@route
def callback_that_equals_another():
    @dataclasses.dataclass(frozen=True)
    class Read:
        target: float = dataclasses.field(compare=False)

        def __call__(self):
            return np.float32(self.target)

    holder, shape = types.SimpleNamespace(), jax.ShapeDtypeStruct((), np.float32)
    return (
        lambda a: a - jax.pure_callback(holder.read, shape),
        (),
        setter(holder, "read", Read),
    )


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
