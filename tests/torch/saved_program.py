"""The program in `saved_program.pt2`, which every later release must load.

`python -m tests.torch.saved_program FILE` writes one. Add a file for a new format, and
never overwrite an old one.
"""

import sys

import torch

from leafwise.torch import registered
from tests.torch import classes as c

STATICS = (True, 2.0, -0.0, [1, {"k": b"v"}], frozenset({1j}), c.Config(3.0), c.Phase.RUN)


def example(rows=3, phase=c.Phase.WARM):
    x = torch.arange(float(rows))
    bag = c.Bag(b=c.Machine(x + 1, phase), a=c.Record(x + 2, torch.float16))
    bag.unit = ("m", 1.0)
    return c.Outer(x, c.Inner(x + 3, 2.0), [bag, "relu"], STATICS)


def export(strict=False):
    value, shapes = example(), torch.export.ShapesCollection()
    bag, rows = value.extra[0], {0: torch.export.Dim("rows")}
    for tensor in (value.x, value.inner.w, bag["a"].x, bag["b"].x):
        shapes[tensor] = rows
    return torch.export.export(
        c.Call(c.step), (value,), dynamic_shapes=shapes, strict=strict
    )


if __name__ == "__main__":
    with registered(*c.EVERY):
        program = export()
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds paths.
        with open(sys.argv[1], "xb") as file:
            torch.export.save(program, file)
