"""From the tree to the solver's vector, and back."""
