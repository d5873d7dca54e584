"""Save a tree, and load what was saved. Needs the extra `checkpoint`.

safetensors or Orbax holds the arrays, under their dotted names. Orbax's are percent-encoded.
A key is stored as its data and an enum as its values. A NumPy dtype that either library lacks
gets a last axis: of two doubles for `complex128`, and of bytes for any other.

The rest is JSON, under `"leafwise"` in the file's metadata. It has a `version`, a list of distinct
`entries`, and `places`, which gives the index of the entry for each name. An entry lists the kind,
dtype, shape, class name, value or keys, enum members, modules of the names, printed form, and
batch axes of a `Packed` (-1 if it is none). Values are encoded as for `leafwise.export`.
"""

from leafwise._core.support import needs_extra, publish

with needs_extra("checkpoint", "leafwise.checkpoint"):
    from leafwise.checkpoint._dicts import from_dict, to_dict
    from leafwise.checkpoint._files import load, save
    from leafwise.checkpoint._orbax import Restore, Save

__all__ = ["Restore", "Save", "from_dict", "load", "save", "to_dict"]

publish(__name__)
