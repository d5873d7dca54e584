"""The one encoding of static values, shared by `jax.export`, torch and checkpoints.

It is versioned JSON; the docstring of `leafwise.export` specifies it. Loading imports no module,
and calls no function or constructor that the text names.
"""

import json
from typing import Any

from leafwise._encoding._names import declare as declare
from leafwise._encoding._names import declared_class as declared_class
from leafwise._encoding._names import declared_name as declared_name
from leafwise._encoding._names import find as find
from leafwise._encoding._names import name_of as name_of
from leafwise._encoding._read import Reader as Reader
from leafwise._encoding._read import UnknownNameError as UnknownNameError
from leafwise._encoding._records import field_names as field_names
from leafwise._encoding._records import record_fields as record_fields
from leafwise._encoding._write import Writer as Writer

VERSION = 1


def dumps(value: Any, where: str) -> str:
    """Encode `value` as ASCII text, or raise a `TypeError` that names `where`."""
    document = {"leafwise": VERSION, "value": Writer().write(value, where)}
    return json.dumps(document, separators=(",", ":"))


def loads(text: str) -> Any:
    """Undo `dumps`, with exact types, or raise a `ValueError`."""
    try:
        document = json.loads(text)
        version, node = document["leafwise"], document.get("value", ...)
        if type(version) is not int or version < 1:
            raise ValueError(f"{version!r} is no version")
        if version <= VERSION:
            return Reader().read(node)
    except UnknownNameError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(
            f"The stored static value {text!r:.80} is malformed ({error!r:.200}). "
            "The file is damaged, or leafwise did not write it. Export it again."
        ) from error
    raise ValueError(
        f"The stored static value has format version {version}, but this leafwise reads "
        f"versions up to {VERSION}. Upgrade leafwise."
    )
