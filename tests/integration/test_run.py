"""`regfuse run`, with its output files verified independently of the code that wrote them."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import yaml
from pydicom import Dataset, dcmread, uid

from daemon.workflows.registry import get_workflow
from dicom_io.readers.files import has_same_content
from dicom_io.readers.series import read_series_directory
from dicom_io.writers.phantom import write_phantom_series
from pipeline.core.grid import Grid
from pipeline.core.interpolation import sample_volume
from pipeline.core.resampling import resample_volume
from pipeline.core.transforms import RigidTransform
from tests.support.config import create_config_values
from tests.support.conformance import read_uid_table
from tests.support.dicom_files import list_dicom_files, modify_files
from tests.support.node_process import run_regfuse
from tests.support.phantoms import QUICK_PHANTOM, get_phantom_volume
from tests.support.requirements import find_public_data
from tests.support.results import assert_correct_results, assert_valid_dicom, filter_by_sop_class
from tests.support.series_factory import create_air_volume, write_dose

ALL_OUTPUTS = [output.name for output in get_workflow("head").outputs]
DEFORMED_FOR_REGISTRATION_CODE = "125027"


@dataclass(frozen=True)
class BatchRun:
    """What one `regfuse run` printed and wrote. `quality` is the quality.json of its only computed case, if any."""

    exit_status: int
    stdout: str
    stderr: str
    quality: dict | None
    datasets: list[Dataset]


@pytest.fixture
def input_directory(phantom_directory, tmp_path):
    """A modifiable copy of the phantom."""
    return shutil.copytree(phantom_directory, tmp_path / "in")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def run_batch(output_directory, *input_paths, config_values=None):
    options = ["--out", output_directory]
    if config_values is not None:
        config_path = output_directory.with_name("config.yaml")
        config_path.write_text(yaml.safe_dump(config_values))
        options += ["--config", config_path]
    result = run_regfuse("run", *input_paths, *options)
    quality_path = next(output_directory.glob("*/quality.json"), None)
    return BatchRun(
        exit_status=result.returncode,
        stdout=result.stdout,
        stderr=result.stderr,
        quality=json.loads(quality_path.read_text()) if quality_path else None,
        datasets=[dcmread(path) for path in list_dicom_files(*output_directory.glob("*/"))],
    )


def read_first_image(series_directory):
    return dcmread(list_dicom_files(series_directory)[0])


def test_the_default_outputs_are_correct_and_valid(input_directory, output_directory):
    patient_name = "Yamada^Tarou=山田^太郎"

    def set_japanese_identity(dataset):
        dataset.SpecificCharacterSet = ["", "ISO 2022 IR 87"]
        dataset.PatientName = patient_name
        dataset.IssuerOfPatientID = "HOSPITAL"

    modify_files(list_dicom_files(input_directory), set_japanese_identity)
    (input_directory / "notes.txt").write_text("not DICOM")
    shutil.copy(list_dicom_files(input_directory / "ct")[5], input_directory / "duplicate slice")

    run = run_batch(output_directory, input_directory)
    assert run.exit_status == 0, run.stdout + run.stderr
    ct = read_first_image(input_directory / "ct")
    mr = read_first_image(input_directory / "t2")
    assert_correct_results(run.datasets, ct, mr)
    assert {str(dataset.PatientName) for dataset in run.datasets} == {patient_name}
    assert {dataset.IssuerOfPatientID for dataset in run.datasets} == {"HOSPITAL"}
    assert run.quality["verdict"] == "passed"
    assert run.quality["figures"]["guided_by"] == ["Ventricles"]
    assert run.quality["fusion"][0]["factor"] > 1
    assert_valid_dicom(output_directory)


@pytest.mark.parametrize(
    ("route_values", "is_field_rejected"),
    [
        pytest.param({"gate": {"max_displacement_mm": 0.5}}, True, id="field rejected"),
        pytest.param({"deformable": "none"}, False, id="deformable disabled"),
    ],
)
def test_rigid_results_replace_deformable_ones_and_are_described_as_rigid(
    phantom_directory, output_directory, route_values, is_field_rejected
):
    config_values = create_config_values(tps_port=1)
    config_values["node"]["uid_root"] = "1.2.3.4"
    route = config_values["routes"][0]
    route |= route_values
    route["fusion"] = [{"wavelet": "db2", "approximation": "max", "detail": "min", "mr_colour": "grey"}, {}]

    run = run_batch(output_directory, phantom_directory, config_values=config_values)
    assert run.exit_status == (3 if is_field_rejected else 0)
    assert run.quality["outcome"] == "rigid"
    assert ("the displacement field is implausibly large" in run.stdout) == is_field_rejected
    assert len({(dataset.SeriesNumber, dataset.SeriesDescription) for dataset in run.datasets}) == 6
    for dataset in run.datasets:
        assert "rigid" in dataset.SeriesDescription.lower()
        assert dataset.SOPInstanceUID.startswith("1.2.3.4.")
    assert not filter_by_sop_class(run.datasets, uid.DeformableSpatialRegistrationStorage)
    mr = filter_by_sop_class(run.datasets, uid.MRImageStorage)[0]
    assert mr.DerivationCodeSequence[0].CodeValue != DEFORMED_FOR_REGISTRATION_CODE
    assert_valid_dicom(output_directory)


def test_a_held_case_writes_no_dicom(input_directory, output_directory):
    def mirror_image(dataset):
        dataset.PixelData = dataset.pixel_array[:, ::-1].tobytes()

    modify_files(list_dicom_files(input_directory / "t2"), mirror_image)
    run = run_batch(output_directory, input_directory / "ct", input_directory / "t2")
    assert run.exit_status == 3
    assert run.quality["verdict"] == "held"
    assert run.datasets == []


def make_series_nonconformant(paths):
    """Compress the images, flag them as lossy, and add an invalid date and an undecodable private element."""

    def modify_image(dataset):
        dataset.add_new(0x00090010, "LO", "VENDOR")
        dataset.add_new(0x00091001, "OB", b"abcdef")
        dataset.StudyTime = "090000"
        dataset.PatientBirthDate = "19701340"
        dataset.LossyImageCompression = "01"
        dataset.compress(uid.RLELossless, generate_instance_uid=False)

    modify_files(paths, modify_image)
    for path in paths:
        # A value length of 6 is invalid for the VR FD.
        path.write_bytes(path.read_bytes().replace(b"OB\0\0\6\0\0\0abcdef", b"FD\6\0abcdef"))


def find_high_dose_centroid(case_directory):
    """Return the centroid of the red pixels of the dose captures, in patient coordinates."""
    legend_row_count = 45
    frames = np.array([dcmread(path).pixel_array for path in list_dicom_files(case_directory / "dose")]).astype(int)
    is_red = frames[..., 0] - frames[..., 1] > 80
    is_red[:, :legend_row_count] = False
    grid = read_series_directory(case_directory / "deformed_mr").volume.grid
    return grid.index_to_physical(np.argwhere(is_red).mean(axis=0))


@pytest.mark.filterwarnings("ignore")
def test_every_optional_output_is_written_from_nonconformant_input(input_directory, output_directory):
    dose_center_mm = (20, -10, 15)
    mr_paths = list_dicom_files(input_directory / "t2")
    make_series_nonconformant(mr_paths)
    write_dose(read_first_image(input_directory / "ct"), dose_center_mm, input_directory / "dose.dcm")
    config_values = create_config_values(tps_port=1, outputs=ALL_OUTPUTS)
    config_values["routes"][0]["inputs"]["dose"] = {"show": "wash"}
    config_values["routes"][0]["eyes"] = True

    run = run_batch(output_directory, input_directory, config_values=config_values)
    assert run.exit_status == 0, run.stdout
    (case_directory,) = output_directory.glob("head-*")
    assert {path.stem for path in case_directory.iterdir()} >= {*ALL_OUTPUTS, "quality", "transform"}
    assert len({dataset.SeriesNumber for dataset in run.datasets}) == len(ALL_OUTPUTS)
    assert len({dataset.SeriesDescription for dataset in run.datasets}) == len(ALL_OUTPUTS)
    expected_sop_classes = set(read_uid_table("Storage classes sent")) - {uid.CTImageStorage}
    assert {dataset.SOPClassUID for dataset in run.datasets} == expected_sop_classes
    assert any("lossy" in note for note in run.quality["notes"])
    assert read_first_image(case_directory / "deformed_mr").LossyImageCompression == "01"
    roi_names = [roi.ROIName for roi in dcmread(case_directory / "structures.dcm").StructureSetROISequence]
    assert roi_names[2:] == ["Eye_R auto", "Eye_L auto"]
    assert has_same_content(mr_paths[7], list_dicom_files(case_directory / "original_mr")[7])
    assert np.allclose(find_high_dose_centroid(case_directory), dose_center_mm, atol=1)

    shutil.rmtree(case_directory / "original_mr")  # This copy keeps the invalid PatientBirthDate.
    assert_valid_dicom(case_directory)


def test_a_tilted_ct_in_the_frame_of_reference_of_the_mr_gives_aligned_axial_images(
    input_directory, output_directory, tmp_path
):
    ct_volume = get_phantom_volume(QUICK_PHANTOM, "CT")
    tilt_radians = 0.3
    spacing_vectors = ct_volume.grid.spacing_vectors.copy()
    spacing_vectors[1] = 1.9 * np.array([0, np.cos(tilt_radians), np.sin(tilt_radians)])
    tilted_grid = Grid(ct_volume.grid.shape, ct_volume.grid.origin_mm - [0, 0, 40], spacing_vectors)
    tilted_volume = resample_volume(ct_volume, tilted_grid, fill_value=-1000)
    write_phantom_series(tilted_volume, "CT", read_first_image(input_directory / "t2"), tmp_path / "tilted")

    run = run_batch(output_directory, tmp_path / "tilted", input_directory / "t2", input_directory / "t2_rtstruct.dcm")
    assert run.exit_status == 0, run.stdout
    assert "REG" not in {dataset.Modality for dataset in run.datasets}
    assert any("share a Frame of Reference" in note for note in run.quality["notes"])
    deformed_volume = read_series_directory(next(output_directory.glob("*/deformed_mr"))).volume
    assert np.allclose(deformed_volume.grid.direction[0], [0, 0, 1])

    ct_landmarks_mm, mr_landmarks_mm = QUICK_PHANTOM.create_landmarks("T2")
    mr_volume = get_phantom_volume(QUICK_PHANTOM, "T2")
    best_rigid = RigidTransform.from_landmarks(ct_landmarks_mm, mr_landmarks_mm)
    expected_intensities = sample_volume(mr_volume, mr_landmarks_mm)
    rigid_intensities = sample_volume(mr_volume, best_rigid.transform_points(ct_landmarks_mm))
    deformed_intensities = sample_volume(deformed_volume, ct_landmarks_mm)
    rigid_correlation = np.corrcoef(rigid_intensities, expected_intensities)[0, 1]
    assert np.corrcoef(deformed_intensities, expected_intensities)[0, 1] > rigid_correlation
    assert_valid_dicom(output_directory)


def test_a_truncated_file_is_reported_and_its_series_is_not_registered(input_directory, output_directory):
    truncated_path = list_dicom_files(input_directory / "ct")[40]
    truncated_path.write_bytes(truncated_path.read_bytes()[:5000])
    run = run_batch(output_directory, input_directory)
    assert run.exit_status == 1
    assert run.datasets == []
    assert f"{truncated_path}: the file is truncated" in run.stdout
    assert "lacks 1 of the 88 images" in run.stdout


def test_an_empty_ct_fails_only_its_own_case(phantom_directory, series_factory, output_directory):
    series_factory.write_series("CT", volume=create_air_volume())
    series_factory.write_series("T2")
    run = run_batch(output_directory, series_factory.directory, phantom_directory)
    assert run.exit_status == 1
    assert run.quality["verdict"] == "passed"
    assert "CT series 1: the image shows no object" in run.stdout


def test_a_missing_input_path_is_a_usage_error(tmp_path, output_directory):
    assert run_batch(output_directory, tmp_path / "missing").exit_status == 2


def test_an_invalid_config_is_a_usage_error(tmp_path, output_directory):
    assert run_batch(output_directory, tmp_path, config_values={"rotes": []}).exit_status == 2


def test_input_without_a_case_is_a_failure_that_names_the_files(tmp_path, output_directory):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "head.nii").write_bytes(bytes(400))
    run = run_batch(output_directory, tmp_path / "in")
    assert run.exit_status == 1
    assert "no case" in run.stderr
    assert "Traceback" not in run.stderr
    assert "contains no DICOM instance, only head.nii" in run.stdout


@pytest.mark.parametrize(
    ("data_set_name", "max_rotation_degrees"), [("ct-mr-pair", 5), ("mr-positions", 30), ("mr-enhanced/xa30", 0.5)]
)
def test_real_patients_pass_with_both_eyes_detected(output_directory, data_set_name, max_rotation_degrees):
    run = run_batch(output_directory, find_public_data(data_set_name))
    assert run.exit_status == 0, run.stdout
    assert run.quality["rigid"]["rotation_degrees"] < max_rotation_degrees
    eyes = run.quality["figures"]["structures"].values()
    assert len(eyes) == 2
    for eye in eyes:
        assert eye["deformable"]["mean_distance_mm"] < 4  # The slice spacing of these series is 4 to 5 mm.
    assert_valid_dicom(output_directory)
