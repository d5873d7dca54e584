"""The valid values of a parameter, for `array(domain=...)`.

```python
import jax
import jax.numpy as jnp
import leafwise as lw

@lw.frozen
class Die:
    weights: jax.Array = lw.array(domain=lw.domains.simplex)

vector, structure = lw.ravel(Die(jnp.ones(6) / 6), unconstrained=True)
assert vector.shape == (5,)
assert jnp.isclose(structure.unravel(vector - 3).weights.sum(), 1)
```

Each domain acts on the last axes of an array, so a leaf may be a stack of its members.
"""

from leafwise._core.support import publish
from leafwise.domains._chart import Chart as Chart  # For `ravel` and fits, not for users.
from leafwise.domains._chart import entry_names as entry_names
from leafwise.domains._domain import Domain
from leafwise.domains._matrices import Correlation, PositiveDefinite
from leafwise.domains._vectors import Increasing, Simplex, UnitVector

simplex: Domain = Simplex("simplex")
"""Positive entries that sum to one.

The coordinates are the logarithms of the ratios to the last entry.
"""

positive_definite: Domain = PositiveDefinite("positive_definite")
"""A symmetric matrix with positive eigenvalues.

The coordinates are the lower triangle of its Cholesky factor, row by row, with the
logarithm of the diagonal.
"""

correlation: Domain = Correlation("correlation")
"""A positive definite matrix with ones on its diagonal.

The coordinates are the inverse hyperbolic tangents of its partial correlations, row by row.
`log_det` is for a density over the entries below the diagonal.
"""

increasing: Domain = Increasing("increasing")
"""Entries of which each is above the one before.

The coordinates are the first entry, and the logarithms of the gaps.
"""

unit_vector: Domain = UnitVector("unit_vector")
"""A vector of length one.

No smooth map from `n - 1` numbers covers a sphere once, so there are `n` coordinates, and
they are divided by their length. `log_det` gives that spare length the distribution that it
has for a standard normal vector. The zero vector stands for the first axis.
"""

__all__ = [
    "Domain",
    "correlation",
    "increasing",
    "positive_definite",
    "simplex",
    "unit_vector",
]

publish(__name__)
