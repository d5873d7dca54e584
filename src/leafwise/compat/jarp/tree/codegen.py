"""The names of `liblaf.jarp.tree.codegen`."""

from leafwise import tree
from leafwise.compat.jarp.tree._filters import knowing_is_data
from leafwise.tree.codegen import PyTreeFunctions

__all__ = ["PyTreeFunctions", "codegen_pytree_functions", "register_generic"]

codegen_pytree_functions = knowing_is_data(tree.codegen_pytree_functions, __name__)
register_generic = knowing_is_data(tree.register_generic, __name__)
