"""Tests of running kernels in two threads."""

import os
import subprocess
import sys

import pytest

from pipeline.core.kernels import run_concurrently

CONCURRENT_KERNELS_SCRIPT = """
import numpy as np
from pipeline.core.interpolation import apply_lookup_table
from pipeline.core.kernels import run_concurrently

def sum_lookups(table):
    return sum(apply_lookup_table(np.ones(1 << 20, "f4"), np.array(table, "f4"), 0, 1)[0] for _ in range(50))

print(*run_concurrently(lambda: sum_lookups([0, 1]), lambda: sum_lookups([0, 2])))
"""


@pytest.mark.integration
@pytest.mark.parametrize("threading_layer", ["default", "workqueue"])
def test_run_concurrently_runs_parallel_kernels_on_any_threading_layer(threading_layer):
    environment = os.environ | {"NUMBA_THREADING_LAYER": threading_layer, "NUMBA_NUM_THREADS": "2"}
    command = [sys.executable, "-c", CONCURRENT_KERNELS_SCRIPT]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == "50.0 100.0\n", result.stderr


def test_run_concurrently_propagates_an_exception_from_the_second_function():
    with pytest.raises(ZeroDivisionError):
        run_concurrently(int, lambda: 1 / 0)
