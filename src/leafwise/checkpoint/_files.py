"""`save` and `load`: choose the format, and never leave a checkpoint half replaced."""

import os
import pathlib
import re
import shutil
from collections.abc import Collection
from typing import Any, TypeAlias, TypeVar, overload

import jax
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from leafwise.checkpoint import _safetensors
from leafwise.checkpoint._matching import Rename
from leafwise.checkpoint._orbax import Handler, Restore, Save
from leafwise.checkpoint._restore import Statics

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]

_ORBAX_FILE = re.compile(
    r"_(CHECKPOINT_)?METADATA|_sharding|array_metadatas|commit_success\.txt|d"
    r"|manifest\.ocdbt|ocdbt\.process_\d+"
)


def save(path: PathLike, tree: Any) -> None:
    """Save `tree`, with its static values.

    ```python
    import tempfile
    import jax.numpy as jnp
    from leafwise import checkpoint

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/state.safetensors"
        checkpoint.save(path, {"x": jnp.ones(3), "step": 7, "unit": "m"})
        assert checkpoint.load(path)["step"] == 7
    ```

    A path that ends in `.safetensors` is one file, and any other is an Orbax folder. With
    several processes, use a folder, and call `save` in each.

    The checkpoint is written beside `path`, in `.NAME.saving`, and replaces an earlier one
    only when it is complete. So two programs must not save to one path at once. A folder
    that holds anything but a checkpoint is refused.

    A static value may be made of numbers, strings, containers, NumPy arrays, paths, enum
    members, functions, classes, and objects that are nothing but their attributes. Anything
    else, such as a lock or a NumPy generator, is refused. An object that the tree holds
    twice is saved twice.
    """
    is_file = str(path).endswith(".safetensors")
    if is_file and jax.process_count() > 1:
        raise ValueError(f"Processes can't share {path}. Drop the suffix, for a folder.")
    path = _local(path)
    _check_replaceable(path, is_file)
    staging = _staging(path)
    new, previous = staging / "new", staging / "previous"
    is_first = jax.process_index() == 0
    multihost_utils.sync_global_devices("leafwise: checked")
    if is_first:
        _clear(path)
        staging.mkdir(parents=True)
    try:
        if is_file:
            _safetensors.write(new, tree)
        else:
            with ocp.Checkpointer(Handler()) as checkpointer:
                checkpointer.save(new, args=Save(tree))
        if is_first:
            # No rename replaces a folder. `load` and `_clear` mend a kill between these two.
            if path.is_dir():
                path.rename(previous)
            new.replace(path)
    finally:
        if is_first:
            _clear(path)
    multihost_utils.sync_global_devices("leafwise: saved")


def _local(path: PathLike) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"A {type(path).__name__} is no path. Give the path first.")
    if "://" in str(path):
        raise ValueError(
            f"{path} is no local path. For remote storage, use Orbax's CheckpointManager "
            "with checkpoint.Save and checkpoint.Restore."
        )
    return pathlib.Path(path).expanduser().resolve()


def _staging(path: pathlib.Path) -> pathlib.Path:
    return path.with_name(f".{path.name}.saving")


def _clear(path: pathlib.Path) -> None:
    """Remove what a save left beside `path`, after putting back what it had moved."""
    staging = _staging(path)
    if (staging / "previous").exists() and not path.exists():
        (staging / "previous").rename(path)
    if staging.exists():
        shutil.rmtree(staging)


def _check_replaceable(path: pathlib.Path, is_file: bool) -> None:
    if path.exists() and path.is_file() != is_file:
        raise FileExistsError(
            f"{path} is a {'folder' if is_file else 'file'}, and only a name that ends in "
            ".safetensors is saved as one file. Choose another path."
        )
    names = sorted(each.name for each in path.iterdir()) if path.is_dir() else []
    if "_METADATA" in names:
        names = [name for name in names if not _ORBAX_FILE.fullmatch(name)]
    if names:
        raise FileExistsError(
            f"{path} holds {names[0]}, which this function did not write and would "
            f"delete. Save to a new folder, such as {path / 'state'}."
        )


@overload
def load(
    path: PathLike,
    like: None = None,
    *,
    statics: Statics = ...,
    allow: Collection[Any] = (),
) -> Any: ...
@overload
def load(
    path: PathLike,
    like: T,
    *,
    only: Any = None,
    rename: Rename = None,
    statics: Statics = "check",
    allow: Collection[Any] = (),
) -> T: ...
def load(
    path: PathLike,
    like: Any = None,
    *,
    only: Any = None,
    rename: Rename = None,
    statics: Statics = "check",
    allow: Collection[Any] = (),
) -> Any:
    """Give what was saved, or raise one `ValueError` that lists every difference from `like`.

    ```python
    import tempfile
    import jax.numpy as jnp
    from leafwise import checkpoint

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.safetensors"
        checkpoint.save(path, {"body": jnp.ones(3), "head": jnp.ones(10)})
        like = {"encoder": jnp.zeros(3), "head": jnp.zeros(2)}
        model = checkpoint.load(
            path, like, only=lambda m: m["encoder"], rename={"body": "encoder"}
        )
    assert model["encoder"].sum() == 3 and model["head"].sum() == 0
    ```

    It also opens a safetensors file or an Orbax folder that another program wrote. Those
    hold only names, shapes and dtypes, so all else comes from `like`, and an enum goes by its
    value. Their `int64` arrays, such as torch's counters, may go into `int32` ones if the values
    fit. Without `like`, you get a flat dict of their arrays.

    Orbax detects damage to the bytes of an array. The safetensors format has no checksum, so it
    detects only a damaged header or a wrong length.

    Args:
        path: A `.safetensors` file, or an Orbax folder.
        like: The tree to expect, which may come from `jax.eval_shape`. Arrays are placed as
            its shardings say, and otherwise on the default device. A Python number in it
            stands for any scalar of its kind. An abstract `float32` also stands for a NumPy
            double, since `eval_shape` narrows those; the double comes back whole.
            Without `like`, the tree is rebuilt from the classes that this process has defined.
        only: A selector. Its parts are loaded, and the rest of `like` is kept as it is,
            even if it is abstract.
        rename: A dict from old names or prefixes to new ones, or a function from each old
            name to the new. The longest prefix wins, and `None` drops a part. The classes
            above a renamed part are not compared.
        statics: `"check"` refuses static values that differ. `"saved"` or `"like"` says
            which side wins, and `"like"` also accepts other classes. Functions and classes
            are compared by their names alone, not by their code or what they close over.
        allow: The functions and classes that the file may put into the tree. It needs no
            leave for JAX's array functions, dtypes, enums, pytree classes and records.
            A file never makes `load` import a module, or call a function that it names.
    """
    request = Restore(like, only=only, rename=rename, statics=statics, allow=allow)
    path = _local(path)
    places = path, _staging(path) / "previous"
    found = next(filter(pathlib.Path.exists, places), None)
    if found is None:
        beside = sorted(each.name for each in path.parent.glob("*"))
        hint = f"Its folder holds {beside!r:.200}." if beside else "Check the folder."
        raise FileNotFoundError(f"There is no checkpoint at {path}. {hint}")
    if found.is_file():
        return _safetensors.load(found, request)
    if (found / "default" / "_METADATA").exists():  # One step of a `CheckpointManager`.
        found /= "default"
    if not (found / "_METADATA").exists():
        inside = sorted(each.name for each in found.iterdir())
        raise ValueError(
            f"Can't load {found}. It has no _METADATA, so it is no checkpoint, or is cut short. "
            f"It holds {inside!r:.200}. If one of those is a checkpoint, give its path."
        )
    with ocp.Checkpointer(Handler()) as checkpointer:
        return checkpointer.restore(found, args=request)
