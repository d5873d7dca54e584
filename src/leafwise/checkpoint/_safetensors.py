"""One file that any safetensors reader opens."""

import pathlib
import re
import shutil
from collections.abc import Mapping
from typing import Any

import safetensors
import safetensors.numpy

from leafwise._encoding import UnknownNameError
from leafwise.checkpoint._entries import Entry, Source, bare_entry, contents, loads, reading
from leafwise.checkpoint._leaves import portable
from leafwise.checkpoint._restore import Request, restore

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}


def write(path: pathlib.Path, tree: Any) -> None:
    """Write a new file, in a folder of its own."""
    description, arrays = contents(tree)
    if "__metadata__" in arrays:
        raise ValueError("safetensors reserves the name __metadata__. Rename that key.")
    tensors = {name: portable(array) for name, array in arrays.items()}
    # safetensors makes its file private, so learn the user's usual permissions first.
    usual = path.with_name("permissions")
    usual.touch()
    safetensors.numpy.save_file(tensors, path, {"leafwise": description})
    shutil.copymode(usual, path)


def load(path: pathlib.Path, request: Request) -> Any:
    """Load a file. Only the arrays that are asked for are read."""
    with reading(str(path)):
        # A mapped file would count as one more copy in memory.
        file = safetensors.safe_open(path, "numpy", backend="pread")

    def read(names: Mapping[str, Any]) -> dict[str, Any]:
        return {name: file.get_tensor(name) for name in names}

    with file:
        with reading(str(path)):
            description = (file.metadata() or {}).get("leafwise")
            if description is not None:
                entries = loads(description)
            else:
                entries = {n: _entry(file.get_slice(n), n) for n in file.offset_keys()}
        return restore(Source(str(path), entries, read, description is not None), request)


def _entry(tensor: Any, name: str) -> Entry:
    code = tensor.get_dtype()
    if match := re.fullmatch(r"([A-Z]+)(\d*)", code):
        kind = _KINDS.get(match[1], match[1].lower())  # `BOOL` is spelled out.
        return bare_entry(kind + match[2], tensor.get_shape())
    raise UnknownNameError(
        f"{name} has the dtype {code}, which safetensors gives only to torch. Pass the "
        "result of safetensors.torch.load_file to from_dict."
    )
