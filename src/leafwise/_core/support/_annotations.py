"""Read annotations and signatures, although some of their names are not defined yet."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):  # Annotations are evaluated when they are read.
    import annotationlib

    _FORMAT = annotationlib.Format.FORWARDREF
    _FOR_CLASSES, _FOR_SIGNATURES = {"format": _FORMAT}, {"annotation_format": _FORMAT}
else:
    _FOR_CLASSES: dict[str, Any] = {}
    _FOR_SIGNATURES: dict[str, Any] = {}


def annotations_of(cls: type) -> dict[str, Any]:
    """Give the annotations in the body of `cls`."""
    return inspect.get_annotations(cls, **_FOR_CLASSES)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Give the signature of `function`."""
    return inspect.signature(function, **_FOR_SIGNATURES)
