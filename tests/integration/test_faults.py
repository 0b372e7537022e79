"""A short run of the fault injection benchmark, which asserts the delivery guarantees itself."""

import sys

from benchmarks.faults import run_fault_injection
from tests.support.requirements import skip_if_missing


def test_kills_and_a_faulty_destination_neither_lose_nor_duplicate_results(phantom_directory, tmp_path):
    if sys.platform != "linux":
        skip_if_missing("Linux, to find the worker processes")
    counts = run_fault_injection(phantom_directory, tmp_path, kill_count=8, seed=3)
    assert counts["patients"] == 2
    assert counts["node killed"] > 0
    assert counts["worker killed"] > 0
