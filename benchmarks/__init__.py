"""Benchmarks, run from the repository root as `python -m benchmarks.NAME`. The results are in docs/performance.md."""

import os

# The thread settings of a worker process. They must be set before NumPy and Numba are imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
