"""The liver ultrasound workflow in a node, and fine-tuning of its segmentation model."""

import shutil

import numpy as np
import pytest
from pydicom import dcmread, uid

from daemon.tools.mock_peers import MockTps, send_instances
from daemon.workflows.registry import get_workflow
from dicom_io.readers.files import group_files_by_sop_class
from dicom_io.readers.registrations import read_rigid_registration
from dicom_io.readers.series import read_series_directory, read_series_files
from dicom_io.writers.phantom import write_liver_phantom
from dicom_io.writers.series_metadata import SeriesMetadata
from dicom_io.writers.structure_sets import write_structure_set
from pipeline.core.interpolation import sample_volume
from pipeline.core.vectors import compute_norms
from pipeline.learning.enums import Task
from pipeline.learning.model_file import get_shipped_model_path, load_model
from pipeline.structures.contours import extract_contours
from pipeline.structures.roi import Roi
from tests.support.config import create_config_values
from tests.support.dicom_files import list_dicom_files, modify_files
from tests.support.node_process import NodeProcess, run_regfuse
from tests.support.phantoms import LIVER_PHANTOM, get_liver_view
from tests.support.results import assert_valid_dicom
from tests.support.waiting import wait_until

VALID_VOLUME_FILE = "us/1.dcm"
NOISE_VOLUME_FILE = "us/2.dcm"


@pytest.fixture(scope="module")
def liver_directory(tmp_path_factory):
    """A read-only directory with a CT, its structure set and two ultrasound volumes, of which one is only noise."""
    directory = tmp_path_factory.mktemp("liver")
    view = get_liver_view()
    write_liver_phantom(LIVER_PHANTOM, [view, view], directory, "L1")

    def replace_with_noise(dataset):
        b_mode = view.ultrasound.b_mode
        noise = np.random.default_rng(0).integers(60, 120, b_mode.grid.shape)
        dataset.PixelData = np.where(b_mode.voxels > 0, noise, 0).astype(np.uint8).tobytes()

    modify_files([directory / NOISE_VOLUME_FILE], replace_with_noise)
    return directory


def assert_correct_liver_results(received_paths, liver_directory):
    paths_by_sop_class = group_files_by_sop_class(received_paths)
    ct = read_series_directory(liver_directory / "ct")
    ultrasound = read_series_files([liver_directory / VALID_VOLUME_FILE])
    ct_landmarks_mm, ultrasound_landmarks_mm = get_liver_view().create_landmarks()

    (registration_path,) = paths_by_sop_class[uid.SpatialRegistrationStorage]
    assert dcmread(registration_path).FrameOfReferenceUID == ct.header.frame_of_reference_uid
    ct_to_ultrasound = read_rigid_registration(registration_path, ultrasound.header.frame_of_reference_uid)
    assert compute_norms(ct_to_ultrasound.transform_points(ct_landmarks_mm) - ultrasound_landmarks_mm).mean() < 2

    resampled_ct = read_series_files(paths_by_sop_class[uid.CTImageStorage])
    assert resampled_ct.header.frame_of_reference_uid == ultrasound.header.frame_of_reference_uid
    actual_hu = sample_volume(resampled_ct.volume, ultrasound_landmarks_mm)
    expected_hu = sample_volume(ct.volume, ct_landmarks_mm)
    assert np.corrcoef(actual_hu, expected_hu)[0, 1] > 0.7

    assert len(paths_by_sop_class[uid.SecondaryCaptureImageStorage]) == 2 * ultrasound.volume.grid.shape[0]
    assert len(paths_by_sop_class[uid.EncapsulatedPDFStorage]) == 1


def test_one_preprocessed_ct_serves_two_volumes_and_the_noise_volume_is_held(liver_directory, tmp_path):
    outputs = [output.name for output in get_workflow("liver-ultrasound").outputs]
    with MockTps(tmp_path / "tps") as tps:
        config_values = create_config_values(tps.port, outputs)
        config_values["routes"][0] |= {
            "workflow": "liver-ultrasound",
            "inputs": {"fixed": {"modality": "CT"}, "moving": {"modality": "US"}},
        }
        with NodeProcess(tmp_path / "node", config_values) as node:
            send_instances(list_dicom_files(liver_directory / "ct", liver_directory / "ct_rtstruct.dcm"), node.port)
            (cache_path,) = wait_until(lambda: list(node.data_directory.glob("cache/*.prepared")))
            cache_modified_time_ns = cache_path.stat().st_mtime_ns

            send_instances([liver_directory / VALID_VOLUME_FILE], node.port)
            node.wait_for_case("L1", "done")
            send_instances([liver_directory / NOISE_VOLUME_FILE], node.port)
            held_case = node.wait_for_case("L1", "held")
            wait_until(lambda: node.database.cases.get_case(held_case.id).is_report_written)
            assert cache_path.stat().st_mtime_ns == cache_modified_time_ns
            assert all(line.startswith("{") for line in node.log.splitlines()), node.log

    assert_correct_liver_results(tps.received_paths, liver_directory)
    assert_valid_dicom(tps.output_directory)


def test_the_shipped_model_is_fine_tuned_on_a_labeled_volume(liver_directory, tmp_path):
    input_directory = tmp_path / "in"
    shutil.copytree(liver_directory / "us", input_directory / "us")
    ultrasound = get_liver_view().ultrasound
    rois = [Roi("Liver", extract_contours(ultrasound.liver)), Roi("Portal vein", extract_contours(ultrasound.veins))]
    series = read_series_files([liver_directory / VALID_VOLUME_FILE])
    metadata = SeriesMetadata(9, "Labels", model_name="editor")
    write_structure_set(rois, series, metadata, input_directory / "rtstruct.dcm")

    options = ["--task=liver-ultrasound", "--from=shipped", "--phantoms=1", "--augment=1", "--epochs=2"]
    result = run_regfuse("train", input_directory, "--out", tmp_path / "tuned.npz", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("skipped") == 1, result.stdout

    tuned_model = load_model(tmp_path / "tuned.npz")
    shipped_model = load_model(get_shipped_model_path(Task.LIVER_ULTRASOUND))
    assert tuned_model.card.records[:-1] == shipped_model.card.records
    record = tuned_model.card.records[-1]
    assert max(record.training_losses + record.validation_losses) < 0.7
    assert 0 < np.abs(tuned_model.weights[0] - shipped_model.weights[0]).max() < 0.01
