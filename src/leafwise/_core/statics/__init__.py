"""The static key: when two values may share compiled code."""

from leafwise._core.statics._contents import copy_parts as copy_parts
from leafwise._core.statics._records import compared_fields as compared_fields
from leafwise._core.statics._records import is_frozen as is_frozen
from leafwise._core.statics._scan import PLAIN as PLAIN
from leafwise._core.statics._scan import Identity as Identity
from leafwise._core.statics._scan import StaticFieldError as StaticFieldError
from leafwise._core.statics._static import Static as Static
from leafwise._core.statics._static import freeze as freeze
from leafwise._core.statics._static import recent as recent
from leafwise._core.statics._static import thaw as thaw
from leafwise._core.statics._static import unpickle_static as unpickle_static
