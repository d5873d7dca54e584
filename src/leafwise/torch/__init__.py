"""Use the same classes with torch: `torch.export`, `torch.compile` and `torch.func`.

**What torch refuses.**

- `None` in a data field, under `torch.func`. Declare an optional tensor with `auto()`.
- Integer leaves, enums among them, under `torch.func.grad`. Pass them in another argument.
- A tensor or a dynamic size in a static field. Declare the field with `array()`.
- `leafwise.replace`, `leafwise.tree` and `==` on instances, in compiled code. Use `attrs.evolve`
  and torch's `tree_map`.
- A `cached_property` of a class with slots, or a `torch.cond` branch that returns a new instance,
  in compiled code. Use a `property`, and return tensors from branches.
- Some statics, where compiled code flattens an instance, as it does a strict export's output: a
  NumPy array, a bare `object()`, or an object built in that code that is no container, dataclass
  or attrs instance. Use a tuple, build the object outside, or export with `strict=False`.

**Defaults and roles.** A numeric `array(default=...)` is a tensor under a torch transform, and a
JAX array elsewhere; a default with several arrays is always JAX's. An auto field that `tree_map`
filled with something other than data keeps its role inside compiled code, but not in its result,
so make trees such as `in_dims` outside. To `leafwise.tree`, a tensor in an `auto()` field is
static. `partial` and `PyTreeProxy` have no torch callbacks, so keep tensors in fields.

**Saved programs.** A class is stored as its module and name, and loading refuses changed fields or
enum values. Statics are stored in the encoding of [`leafwise.export`][]. A field may also hold one
`torch.dtype`, `torch.device` or `torch.Size`; anything else is refused at saving. Registered
classes load through torch's restricted unpickler. If an example input is of a class that another
library registered, such as a transformers `ModelOutput`, torch falls back to full pickle.

A static value stays in memory as long as the code that was compiled for it, and
`torch.compiler.reset()` frees both. The bridge relies on private parts of torch 2.13. If your torch
lacks one that it patches, a `LeafwiseWarning` names the part and what will not work.
"""

from leafwise._core.support import needs_extra, publish

with needs_extra("torch", "leafwise.torch"):
    import torch as _torch  # noqa: F401

from leafwise.torch._auto import Mixed
from leafwise.torch._convert import to_jax, to_torch
from leafwise.torch._derive import make_flattening_function_for_dataclass
from leafwise.torch._register import (
    register_class_flattening,
    registered,
    unregister_class_flattening,
)
from leafwise.torch._saving import load_node
from leafwise.torch._statics import unpickle_static

__all__ = [
    "make_flattening_function_for_dataclass",
    "register_class_flattening",
    "registered",
    "to_jax",
    "to_torch",
    "unregister_class_flattening",
]

# Saved programs and pickled treespecs also name these here.
publish(__name__, Mixed, load_node, unpickle_static)
