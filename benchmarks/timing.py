"""Wall-clock timing of calls and of `regfuse` commands."""

import time

from tests.support.node_process import run_regfuse


def measure_seconds(function, *arguments, **options):
    """Call `function` and return the elapsed wall-clock time."""
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def measure_command_seconds(*arguments):
    """Run `regfuse` in a new process and return the elapsed wall-clock time. The exit status must be 0."""
    return measure_seconds(run_regfuse, *arguments, check=True)
