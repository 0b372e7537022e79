"""Numba compilation settings for the performance-critical loops.

No parallel loop accumulates across its iterations, so results do not depend on the number of threads.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np


def _create_kernel_decorator(**extra_options: Any) -> Callable[..., Any]:
    # fastmath stays off: with it, a newly compiled kernel rounds differently from the same kernel loaded from cache.
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", **extra_options}

    def compile_kernel(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # neither the installation directory nor the home directory is writable
            return numba.njit(**options)(function)

    return compile_kernel


serial_kernel = _create_kernel_decorator()
parallel_kernel = _create_kernel_decorator(parallel=True)
inline_kernel = _create_kernel_decorator(forceinline=True)
prange: Callable[..., range] = numba.prange


def to_kernel_array(voxels: np.ndarray) -> np.ndarray:
    """Convert to a contiguous float32 array, except that int16 is kept: full-size images are too large to convert."""
    dtype = np.int16 if voxels.dtype == np.int16 else np.float32
    return np.ascontiguousarray(voxels, dtype)


def run_concurrently[A, B](first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Call both functions, in two threads where that is safe, and return both results.

    Kernels and file I/O release the GIL, so they overlap with the time that the other thread spends in Python code.
    """
    # Without OpenMP or TBB, numba uses its workqueue threading layer, which aborts on concurrent access.
    if numba.get_num_threads() == 1 or numba.threading_layer() == "workqueue":
        return first(), second()
    with ThreadPoolExecutor(max_workers=1) as executor:
        second_future = executor.submit(second)
        return first(), second_future.result()
