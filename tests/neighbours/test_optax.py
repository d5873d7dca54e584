import jax
import jax.numpy as jnp
import optax
import pytest

import leafwise as lw
from leafwise import tree
from tests.support import A, Layer, Lazy, Model, P, counted


@lw.frozen
class Line:
    slope: object
    extra: object = lw.auto()
    scale: object = lw.array(default=2.0, trainable=False)
    steps: object = lw.array(default=3)
    phase: P = P.B
    lazy: Lazy = Lazy.B
    unit: str = lw.static(default="m")


@lw.frozen
class Training:
    line: Line
    optimizer_state: object
    key: object


def line():
    return Line(jnp.float32(0), [jnp.float32(0), "bias"])


def loss(line):
    x = jnp.linspace(-1, 1, 8)
    return jnp.mean((line.scale * line.slope * x + line.extra[0] - (6 * x + 1)) ** 2)


def one_step(optimizer, parameters, gradient):
    updates, _ = optimizer.update(gradient, optimizer.init(parameters), parameters)
    return optax.apply_updates(parameters, updates)


def is_spared(fitted):
    held = fitted.scale, fitted.steps, fitted.steps.dtype, fitted.phase, fitted.lazy
    return held == (2.0, 3, jnp.int32, P.B, Lazy.B)


def test_training_with_our_classes_as_parameters_and_state():
    optimizer = optax.masked(optax.adam(0.1), tree.mask(line(), None))

    def step(state, _):
        gradient = lw.filter_grad(loss)(state.line)
        updates, inner = optimizer.update(gradient, state.optimizer_state, state.line)
        key = jax.random.fold_in(state.key, 1)
        return Training(optax.apply_updates(state.line, updates), inner, key), None

    start = Training(line(), optimizer.init(line()), jax.random.key(0))
    fitted = jax.lax.scan(step, start, length=300)[0].line
    assert (fitted.slope, fitted.extra[0]) == pytest.approx((3, 1), abs=1e-3)
    assert fitted.extra[1] == "bias"
    assert is_spared(fitted)


def test_adam_without_the_mask_changes_the_dtypes_of_its_state():
    optimizer, gradient = optax.adam(0.1), lw.filter_grad(loss)(line())
    assert is_spared(one_step(optimizer, line(), gradient))
    before = optimizer.init(line())
    after = optimizer.update(gradient, before)[1]
    assert (before[0].mu.steps.dtype, after[0].mu.steps.dtype) == (jnp.int32, jnp.float32)


def test_a_jitted_step_is_traced_once():
    optimizer = optax.adam(0.1)

    def step(layer, state):
        updates, state = optimizer.update(layer, state)
        return optax.apply_updates(layer, updates), state

    step, traces = counted(step)
    parameters = A(jnp.ones(2), [jnp.ones(2), "relu"])
    carry = parameters, optimizer.init(parameters)
    for _ in range(3):
        carry = step(*carry)
    assert len(traces) == 1


def test_lbfgs_with_its_line_search():
    def objective(a):
        return jnp.sum((a.x - 1) ** 2) + (a.s[0] + 2) ** 2

    optimizer, a = optax.lbfgs(), A(jnp.zeros(2), [jnp.float32(0), "relu"])

    def step(carry, _):
        a, state = carry
        value, gradient = jax.value_and_grad(objective)(a)
        updates, state = optimizer.update(
            gradient, state, a, value=value, grad=gradient, value_fn=objective
        )
        return (optax.apply_updates(a, updates), state), None

    assert objective(jax.lax.scan(step, (a, optimizer.init(a)), length=4)[0][0]) < 1e-8


def test_gradients_are_zero_for_what_is_not_trained():
    gradient = lw.filter_grad(loss)(line())
    assert gradient.slope < 0
    assert (gradient.scale, gradient.steps) == (0, 0)
    assert (gradient.phase.value, gradient.lazy.value) == (0, 0)
    assert is_spared(one_step(optax.sgd(0.1), line(), gradient))


def test_weight_decay_needs_the_mask():
    decay = optax.adamw(0.1, weight_decay=1.0)
    gradient = lw.filter_grad(loss)(line())
    decayed = one_step(decay, line(), gradient)
    assert decayed.scale < 2
    assert decayed.phase is P.A
    assert is_spared(
        one_step(optax.masked(decay, tree.mask(line(), None)), line(), gradient)
    )


def test_optax_cannot_hold_a_typed_key():
    parameters = A(jnp.ones(2), jax.random.key(0))
    gradient = lw.filter_grad(lambda a: a.x.sum())(parameters)
    assert gradient.s is None
    with pytest.raises((TypeError, ValueError), match=r"key<fry>|None"):
        one_step(optax.sgd(0.5), parameters, gradient)

    without = lw.replace(parameters, s=None)
    assert one_step(optax.sgd(0.5), without, gradient) == A(jnp.full(2, 0.5), None)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x, "relu"], lambda x: {"w": x, "n": 1}]
)
@pytest.mark.parametrize("selector", [lambda a: a.x, lambda a: a.s], ids=["x", "s"])
def test_masked_with_an_auto_field(wrap, selector):
    a = A(jnp.ones(2), wrap(jnp.ones(2)))
    mask = tree.mask(a, selector)
    optimizer = optax.masked(optax.sgd(0.5, momentum=0.9), mask)
    stepped = jax.jit(lambda a: one_step(optimizer, a, a))(a)
    # Optax passes the gradient of an unselected leaf through as its update.
    assert stepped == jax.tree.map(lambda m: jnp.full(2, 0.5 if m else 2.0), mask)


def test_a_mask_as_labels():
    model = Model([Layer(jnp.ones(2)), Layer(jnp.ones(3))])
    labels = tree.mask(model, lambda m: m.layers[1], "fit", "hold")
    optimizer = optax.partition(
        {"fit": optax.adam(0.5), "hold": optax.set_to_zero()}, labels
    )
    stepped = one_step(optimizer, model, model)
    assert stepped.layers[1].w.tolist() == pytest.approx([0.5] * 3, abs=1e-4)
    assert stepped.layers[0] == model.layers[0]


def test_labels_in_an_auto_field_stay_leaves():
    a = A(jnp.ones(2), [jnp.ones(2), "relu"])
    labels = tree.mask(a, lambda a: a.s, "fit", "hold")
    optimizer = optax.partition(
        {"fit": optax.sgd(0.5), "hold": optax.set_to_zero()}, labels
    )
    assert one_step(optimizer, a, a) == A(jnp.ones(2), [jnp.full(2, 0.5), "relu"])


def test_tree_arithmetic():
    def of(x, y):
        return A(jnp.float32(x), [jnp.float32(y), "relu"])

    a = of(3, 4)
    assert optax.tree.add(a, a) == optax.tree.scale(2.0, a) == of(6, 8)
    assert optax.tree.sub(a, a) == optax.tree.zeros_like(a)
    assert optax.tree.add_scale(a, -2.0, a) == of(-3, -4)
    assert optax.tree.vdot(a, a) == 25
    assert optax.tree.norm(a) == 5
    noise = optax.tree.random_like(jax.random.key(0), a)
    assert jax.tree.structure(noise) == jax.tree.structure(a)


def test_a_callable_class_needs_its_labels_as_a_function():
    @lw.frozen
    class Gain:
        w: object

        def __call__(self, x):
            return self.w * x

    gain = Gain(jnp.float32(1))
    masked = optax.masked(optax.sgd(0.5), tree.mask(gain, None))
    assert one_step(masked, gain, gain).w == 0.5

    def labels(gain):
        return tree.mask(gain, None, "fit", "hold")

    with pytest.raises(TypeError, match="can't multiply sequence"):
        optax.partition({"fit": optax.sgd(0.5)}, labels(gain)).init(gain)
    assert one_step(optax.partition({"fit": optax.sgd(0.5)}, labels), gain, gain).w == 0.5
