"""The error for an optional dependency that is not installed."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a missing module in the block into advice to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {error.name}, which comes with the extra leafwise[{extra}]. "
            f'In a clone of leafwise, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
