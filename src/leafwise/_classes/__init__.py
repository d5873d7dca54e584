"""Ways to make a pytree."""

from leafwise._classes._define import PyTreeType as PyTreeType
from leafwise._classes._define import define as define
from leafwise._classes._define import frozen as frozen
from leafwise._classes._define import frozen_static as frozen_static
from leafwise._classes._emit import Emitter as Emitter
from leafwise._classes._enum import Enum as Enum
from leafwise._classes._enum_leaves import UNKNOWN as UNKNOWN
from leafwise._classes._enum_leaves import unresolved as unresolved
from leafwise._classes._methods import plain_setattr as plain_setattr
from leafwise._classes._methods import with_static_check as with_static_check
from leafwise._classes._partial import Partial as Partial
from leafwise._classes._partial import partial as partial
from leafwise._classes._pickling import unpickle_with_roles as unpickle_with_roles
from leafwise._classes._proxy import CallableProxy as CallableProxy
from leafwise._classes._proxy import PyTreeProxy as PyTreeProxy
from leafwise._classes._register import register_fieldz as register_fieldz
from leafwise._classes._register import register_generic as register_generic
