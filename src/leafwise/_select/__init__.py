"""Point at parts of a tree, and edit them."""

from leafwise._select._edit import apply as apply
from leafwise._select._edit import mask as mask
from leafwise._select._edit import replace as replace
from leafwise._select._edit import update as update
from leafwise._select._parameters import Setting as Setting
from leafwise._select._parameters import free_steps as free_steps
from leafwise._select._parameters import settings_of as settings_of
from leafwise._select._places import covering as covering
from leafwise._select._selector import find as find
from leafwise._select._selector import prefix_places as prefix_places
from leafwise._select._selector import select_groups as select_groups
