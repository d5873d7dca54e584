"""Trees along an axis."""

from leafwise._batch._dtypes import is_numpy as is_numpy
from leafwise._batch._dtypes import refuse_foreign as refuse_foreign
from leafwise._batch._rows import put as put
from leafwise._batch._rows import take as take
from leafwise._batch._rule import Batch as Batch
from leafwise._batch._rule import Leaves as Leaves
from leafwise._batch._rule import is_axis as is_axis
from leafwise._batch._rule import is_inner as is_inner
from leafwise._batch._rule import with_axis as with_axis
from leafwise._batch._stack import concatenate as concatenate
from leafwise._batch._stack import stack as stack
from leafwise._batch._unstack import unstack as unstack
from leafwise._batch._where import pick as pick
from leafwise._batch._where import select as select
from leafwise._batch._where import where as where
