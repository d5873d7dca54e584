"""JAX's sparse matrices, which keep their shape beside their leaves."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from leafwise._core.traversal import Form, flatten


def _matrices(tree: Any, form: Form) -> Iterator[tuple[int, Any]]:
    """Yield each sparse matrix in `tree`, with the position of its first leaf."""
    # No matrix exists before its module is imported, and importing that is slow.
    sparse = sys.modules.get("jax.experimental.sparse")
    if sparse and any(issubclass(cls, sparse.JAXSparse) for cls in form.classes):
        index = 0
        for part in flatten(tree, lambda node: isinstance(node, sparse.JAXSparse))[0]:
            if isinstance(part, sparse.JAXSparse):
                yield index, part
            index += len(flatten(part)[0])


def check_sparse(tree: Any, form: Form, axes: Sequence[int | None]) -> None:
    """Refuse an axis, of those given for each leaf, that is no batch axis of its matrix."""
    for index, matrix in _matrices(tree, form):
        if axes[index] not in (None, *range(getattr(matrix, "n_batch", 0))):
            raise ValueError(
                f"{form.leaf_name(index)} belongs to a sparse matrix without a batch axis "
                f"{axes[index]}. Give it one with n_batch=, or share it by None in in_axes."
            )


def mend_shapes(tree: Any, form: Form, old_leaves: Sequence[Any]) -> None:
    """Give each matrix whose leaves got other batch axes the shape that goes with them."""
    for index, matrix in _matrices(tree, form):
        if hasattr(matrix, "n_batch") and matrix.data.shape != old_leaves[index].shape:
            own = matrix.shape[len(matrix.shape) - matrix.n_sparse - matrix.n_dense :]
            matrix.shape = matrix.data.shape[: matrix.n_batch] + own
