"""One file that any safetensors reader opens."""

import contextlib
import pathlib
import re
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from leafwise._encoding import UnknownNameError
from leafwise.checkpoint._entries import bare_entry, loads, reading
from leafwise.checkpoint._leaves import contents, portable
from leafwise.checkpoint._restore import Source

_KINDS = {
    "F": "float",
    "BF": "bfloat",
    "I": "int",
    "U": "uint",
    "C": "complex",
    "BOOL": "bool",
}


def write(path: pathlib.Path, tree: Any) -> None:
    """Write a new file, in a folder of its own."""
    description, arrays = contents(tree)
    if "__metadata__" in arrays:
        raise ValueError(
            "safetensors keeps the name __metadata__ for itself. Rename that key."
        )
    tensors = {name: portable(array) for name, array in arrays.items()}
    # safetensors makes its file private, so learn the user's usual permissions first.
    usual = path.with_name("permissions")
    usual.touch()
    safetensors.numpy.save_file(tensors, path, {"leafwise": description})
    shutil.copymode(usual, path)


@contextlib.contextmanager
def opened(path: pathlib.Path) -> Iterator[Source]:
    """Open a file. Its arrays are read only when they are asked for."""
    with reading(str(path)):
        # A mapped file would count as one more copy in memory.
        file = safetensors.safe_open(path, "numpy", backend="pread")
    with file:
        with reading(str(path)):
            description = (file.metadata() or {}).get("leafwise")
            if description is not None:
                entries = loads(description)
            else:
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
                entries = {
                    name: bare_entry(_dtype(each.get_dtype(), name), each.get_shape())
                    for name, each in slices.items()
                }

        def read(names: Mapping[str, Any]) -> dict[str, Any]:
            return {name: file.get_tensor(name) for name in names}

        yield Source(str(path), entries, read, description is not None)


def _dtype(code: str, name: str) -> np.dtype:
    match = re.fullmatch(r"([A-Z]+)(\d*)", code)
    if match is None:
        raise UnknownNameError(
            f"{name} has the dtype {code}, which safetensors gives only to torch. Pass the "
            "result of safetensors.torch.load_file to from_dict."
        )
    return np.dtype(_KINDS[match[1]] + match[2])
