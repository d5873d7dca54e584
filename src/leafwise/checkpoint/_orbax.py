"""An Orbax folder, through a handler that Orbax's `CheckpointManager` can use too."""

import dataclasses
import functools
import urllib.parse
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from leafwise._core.leaves import TreeDef, is_jax_array, step_of
from leafwise.checkpoint._entries import Source, bare_entry, contents, loads, reading
from leafwise.checkpoint._leaves import portable
from leafwise.checkpoint._outline import joined
from leafwise.checkpoint._restore import Request, restore


def _key(name: str) -> str:
    # Orbax makes a path of each key. The root's name is empty.
    return urllib.parse.quote(name, safe="") or "%root"


class Handler(ocp.AsyncCheckpointHandler):  # type: ignore[misc]
    """Gives Orbax a flat dict of arrays, and the description as its custom metadata."""

    def __init__(self) -> None:
        self._arrays = ocp.PyTreeCheckpointHandler()

    @classmethod
    def typestr(cls) -> str:
        """Give the name that Orbax stores, which must outlive this module's."""
        return "leafwise.checkpoint"

    async def async_save(self, directory: Any, args: "Save") -> Any:
        """Copy the arrays to the host, and start to write them."""
        return await self._arrays.async_save(directory, args=_plain(args))

    def save(self, directory: Any, args: "Save") -> None:
        """Write the arrays."""
        self._arrays.save(directory, args=_plain(args))

    def finalize(self, directory: Any) -> None:
        """Merge what the processes wrote."""
        self._arrays.finalize(directory)

    def close(self) -> None:
        """Release Orbax's threads."""
        self._arrays.close()

    def restore(self, directory: Any, args: Request | None = None) -> Any:
        """Load a checkpoint of this handler, or of Orbax's standard one."""
        if isinstance(args, Save):
            raise TypeError("Save can't load. Pass args=checkpoint.Restore(like).")
        with reading(str(directory)):
            metadata = self._arrays.metadata(directory)
            description = (metadata.custom_metadata or {}).get("leafwise")
            treedef: TreeDef
            leaves, treedef = jax.tree.flatten_with_path(metadata.tree)
            keys = [functools.reduce(joined, map(step_of, path), "") for path, _ in leaves]
            if description is not None:
                entries = loads(description)
            else:
                pairs = zip(keys, leaves, strict=True)
                entries = {key: bare_entry(x.dtype, x.shape) for key, (_, x) in pairs}

        def read(shardings: Mapping[str, Any]) -> dict[str, Any]:
            names = {n if description is None else _key(n): n for n in shardings}
            item = [0 if key in names else ocp.PLACEHOLDER for key in keys]
            how = [_restore_args(shardings.get(names.get(key))) for key in keys]  # type: ignore[arg-type]
            plain = ocp.args.PyTreeRestore(treedef.unflatten(item), treedef.unflatten(how))
            arrays = treedef.flatten_up_to(self._arrays.restore(directory, args=plain))
            return {names[k]: x for k, x in zip(keys, arrays, strict=True) if k in names}

        source = Source(str(directory), entries, read, description is not None)
        return restore(source, args or Request())


def _plain(args: "Save") -> Any:
    if not isinstance(args, Save):
        raise TypeError("Restore can't save. Pass args=checkpoint.Save(tree).")
    description, arrays = contents(args.tree)
    is_shared = jax.process_count() > 1
    item = {}
    for name, array in arrays.items():
        # Among several processes, Orbax takes an array of just one of them only from NumPy.
        stays = is_jax_array(array) and not (is_shared and array.is_fully_addressable)
        if array.size:
            item[_key(name)] = array if stays else portable(array)
    if is_shared:
        hosted = [array for array in item.values() if not is_jax_array(array)]
        refuse_disagreement(description, hosted)
    # Orbax refuses a tree without arrays.
    item = item or {"%none": np.zeros(1)}
    return ocp.args.PyTreeSave(item, custom_metadata={"leafwise": description})


def refuse_disagreement(description: str, arrays: Iterable[np.ndarray]) -> None:
    """Refuse values that differ between processes, since only the first one writes them."""
    checksum = zlib.crc32(description.encode())
    for array in arrays:
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    if len(set(multihost_utils.process_allgather(np.uint32(checksum)).tolist())) > 1:
        raise ValueError(
            "The processes hold different values outside the sharded arrays, and only one "
            "would be saved. Gather such a value into an array that is sharded over them."
        )


def _restore_args(sharding: Any) -> Any:
    if sharding is None:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    return ocp.ArrayRestoreArgs(sharding=sharding)


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Saves `tree` through Orbax: `manager.save(step, args=Save(tree))`."""

    tree: Any


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class Restore(Request, ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Loads through Orbax: `manager.restore(step, args=Restore(like))`.

    It takes the arguments of [`load`][leafwise.checkpoint.load], but for the path.
    """
