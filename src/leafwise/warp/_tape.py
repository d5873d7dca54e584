"""Gradients of a function of Warp arrays, from Warp's tape."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import warp as wp

from leafwise.warp._dtypes import is_float


def has_adjoint(kernel: Any) -> bool:
    """Tell whether Warp generates the backward pass of `kernel`."""
    own = kernel.options.get("enable_backward")
    return bool(kernel.module.options["enable_backward"] if own is None else own)


def pull_back(run: Callable[[], None], outputs: Mapping[str, tuple[Any, Any]]) -> None:
    """Record `run`, and carry its outputs' cotangents back to the `grad` of its inputs.

    The tape drops a gradient without a word where it can't follow, so that is refused
    here. `outputs` has each float output and its cotangent, by its name in messages.
    """
    with wp.Tape() as tape:
        run()
    for kernel, name, array in _float_arguments(tape):
        if not has_adjoint(kernel):
            raise TypeError(
                f"The kernel {kernel.key} is built with enable_backward=False, so no "
                "gradient passes it. Turn that option on."
            )
        if not array.requires_grad:
            raise TypeError(
                f"{kernel.key}'s argument {name!r} has no gradient array, so no gradient "
                "passes it. Allocate it with requires_grad=True."
            )
    # Only now, since `wp.copy` overwrites the gradient of its destination. Warp clears
    # these as it goes, so it gets copies: JAX may still need the cotangents.
    for output, cotangent in outputs.values():
        wp.copy(output.grad, cotangent)
    tape.backward()
    # A view of an output has a pointer inside it.
    pointers = [array.ptr for array in tape.gradients if getattr(array, "ptr", None)]
    for where, (output, _) in outputs.items():
        if output.size and not any(
            0 <= at - output.ptr < output.capacity for at in pointers
        ):
            raise TypeError(
                f"Warp's tape saw nothing write {where}, so it has no gradient. "
                "Write it with wp.launch or wp.copy."
            )


def _float_arguments(tape: Any) -> Iterator[tuple[Any, str, Any]]:
    for launch in tape.launches:
        if not callable(launch):
            kernel, _, _, inputs, outputs, *_ = launch
            for name, value in zip(kernel.arg_indices, [*inputs, *outputs], strict=False):
                if isinstance(value, wp.array) and value.size and is_float(value.dtype):
                    yield kernel, name, value
