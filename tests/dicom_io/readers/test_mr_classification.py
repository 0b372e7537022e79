import pytest

from dicom_io.readers.headers import Acquisition
from dicom_io.readers.mr_classification import Weighting, classify_weighting


@pytest.mark.parametrize(
    ("scanning_sequence", "repetition_time_ms", "echo_time_ms", "inversion_time_ms", "description", "expected"),
    [
        (("GR", "IR"), 2000, 3, 900, "", Weighting.T1),
        (("GR",), 300, 2.5, None, "", Weighting.T1),
        (("SE",), 550, 12, None, "t2 says the description", Weighting.T1),
        (("SE", "IR"), 2000, 20, 850, "T1 FLAIR", Weighting.T1),
        (("SE",), 4000, 95, None, "", Weighting.T2),
        (("SE", "IR"), 9000, 90, 2500, "", Weighting.FLAIR),
        (("SE",), 4800, 300, None, "3D_FLAIR", Weighting.FLAIR),
        (("SE",), 3000, 15, None, "", Weighting.PD),
        (("GR",), 700, 20, None, "t2_star", Weighting.OTHER),
        ((), None, None, None, "Ax T2", Weighting.T2),
    ],
)
def test_sequence_parameters_take_precedence_over_the_description(
    scanning_sequence, repetition_time_ms, echo_time_ms, inversion_time_ms, description, expected
):
    acquisition = Acquisition(
        scanning_sequence=scanning_sequence,
        repetition_time_ms=repetition_time_ms,
        echo_time_ms=echo_time_ms,
        inversion_time_ms=inversion_time_ms,
    )
    assert classify_weighting(acquisition, description) is expected
