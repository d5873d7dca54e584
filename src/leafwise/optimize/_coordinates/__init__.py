"""From the tree to the solver's vector, and back."""

from leafwise.optimize._coordinates._coordinates import MAX_DENSE as MAX_DENSE
from leafwise.optimize._coordinates._coordinates import Coordinates as Coordinates
from leafwise.optimize._coordinates._embedding import Embedding as Embedding
from leafwise.optimize._coordinates._embedding import Template as Template
