import pytest

from benchmarks.fuzz import run_fuzzer


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
def test_corrupted_input_is_read_or_rejected_with_an_input_error(tmp_path):
    counts, _ = run_fuzzer(tmp_path, round_count=600, seed=0)
    assert len(counts) == 8, "each of the four readers must have both read and rejected an input"
