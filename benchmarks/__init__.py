"""leafwise beside its peers. Run `python -m benchmarks --help`."""

import sys

# JAX imports filelock if it can, and does not need it here. In a forked process, filelock
# adds an audit hook that makes `id` ten times slower than in an ordinary one.
sys.modules.setdefault("filelock", None)
