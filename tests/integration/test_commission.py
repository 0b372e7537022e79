"""`regfuse commission`, and the route for physical phantoms that the commissioning guide gives."""

import json
import shutil

import numpy as np
import pytest
import yaml
from pydicom import dcmread, uid
from scipy.spatial.transform import Rotation

from daemon.reporting.csv_files import read_landmarks, write_landmarks
from daemon.reporting.transform_files import load_transform
from daemon.workflows.registry import get_workflow, validate_config
from dicom_io.readers.files import group_files_by_sop_class
from dicom_io.readers.registrations import read_deformable_registration, read_rigid_registration
from pipeline.core.grid import Grid
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from tests.support.config import create_config_values
from tests.support.dicom_files import list_dicom_files
from tests.support.node_process import run_regfuse
from tests.support.phantoms import QUICK_PHANTOM
from tests.support.requirements import REPOSITORY_ROOT
from tests.support.results import extract_pdf_text
from tests.support.series_factory import SeriesFactory

# The x and y of each rod's axis, and the z of its upper end.
RODS_MM = ((40, 0, 40), (-30, 35, 10), (-20, -45, 25), (5, 10, -15))


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory, phantom_directory):
    """A commissioned site, whose route has settings that would block the phantoms. Read-only."""
    directory = tmp_path_factory.mktemp("site")
    config_values = create_config_values(tps_port=1)
    (route,) = config_values["routes"]
    route |= {"review": "required", "quiet": "1h"}
    route["inputs"]["fixed"] |= {"from": "tps", "description": "CT"}
    (directory / "config.yaml").write_text(yaml.safe_dump(config_values))
    case_directory = shutil.copytree(phantom_directory, directory / "site-case")
    write_landmarks(*QUICK_PHANTOM.create_landmarks("T2"), case_directory / "landmarks.csv")
    process = run_regfuse("commission", "--export", "--resolution", "quick", "--case", "site-case", cwd=directory)
    assert process.returncode == 0, process.stdout + process.stderr
    return directory


def test_the_report_has_every_patient_position_and_the_site_case(site_directory):
    record = json.loads((site_directory / "commissioning/head.json").read_text())
    assert [trial["verdict"] for trial in record["phantoms"]] == ["passed"] * 9 + ["held"]
    assert 0 < record["site"][0]["measures"][0]["value"] < 1
    text = extract_pdf_text(site_directory / "commissioning/head.pdf")
    for expected_text in ("PASSED", "prone rotation", "feet-first deformation", "at 500 landmarks", "Ventricles: Dice"):
        assert expected_text in text
    assert "FAILED" not in text


@pytest.mark.parametrize(
    ("trial_name", "read_registration", "expected_orientation"),
    [
        ("prone-rotation-T2", read_rigid_registration, [-1, 0, 0, 0, -1, 0]),
        ("feet-first-deformation-T2", read_deformable_registration, [-1, 0, 0, 0, 1, 0]),
    ],
)
def test_the_exported_ground_truth_maps_the_landmarks_onto_each_other(
    site_directory, trial_name, read_registration, expected_orientation
):
    directory = site_directory / "commissioning/head-phantoms" / trial_name
    ct_points_mm, mr_points_mm = read_landmarks(directory / "landmarks.csv")
    ct = dcmread(list_dicom_files(directory / "ct")[0])
    mr = dcmread(list_dicom_files(directory / "t2")[0])
    ground_truth = read_registration(list_dicom_files(directory / "answer")[0], mr.FrameOfReferenceUID)
    assert compute_norms(ground_truth.transform_points(ct_points_mm) - mr_points_mm).max() < 0.1
    assert ct.ImageOrientationPatient == expected_orientation


def test_a_registration_object_that_is_3_mm_off_is_out_of_tolerance(site_directory, tmp_path):
    directory = shutil.copytree(site_directory / "commissioning/head-phantoms/supine-shift-T2", tmp_path / "trial")
    received_paths = list_dicom_files(directory / "received")
    (registration_path,) = group_files_by_sop_class(received_paths)[uid.SpatialRegistrationStorage]
    registration = dcmread(registration_path)
    matrix_item = registration.RegistrationSequence[1].MatrixRegistrationSequence[0].MatrixSequence[0]
    matrix = matrix_item.FrameOfReferenceTransformationMatrix
    matrix[3] = round(matrix[3] + 3, 6)  # the translation along x
    registration.save_as(registration_path)

    (route,) = validate_config(create_config_values(tps_port=1)).routes
    trial = next(get_workflow("head").iter_trials(route, "quick"))
    measurements = trial.measure_results(directory, received_paths)
    (failure,) = [measurement for measurement in measurements if not measurement.passed]
    assert failure.name == "rigid maximum TRE (mm)"
    assert failure.value == pytest.approx(3, abs=1)


def test_a_report_says_how_its_settings_differ_from_the_commissioned_ones(site_directory, tmp_path):
    site_case_report = next(site_directory.glob("commissioning/head-case-1/*/report.pdf"))
    assert "not been commissioned" in extract_pdf_text(site_case_report)
    config_values = yaml.safe_load((site_directory / "config.yaml").read_text())
    config_values["node"]["data_dir"] = str(site_directory / config_values["node"]["data_dir"])
    config_values["routes"][0]["gate"] = {"max_jacobian": 3}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config_values))
    process = run_regfuse("run", site_directory / "site-case", "--out", "out", "--config", "config.yaml", cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    report_text = " ".join(extract_pdf_text(next(tmp_path.glob("out/*/report.pdf"))).split())
    assert "gate.max_jacobian is 3.0, was 1.6." in report_text


def compute_occupancy(signed_distance_mm):
    return (signed_distance_mm / 2 + 0.5).clip(0, 1)


def simulate_rod_phantom(grid, image_to_phantom, rng, *, air, liquid, plastic):
    """Image a liquid-filled plastic cylinder with rods of different lengths and one spherical insert."""
    x, y, z = np.moveaxis(image_to_phantom.transform_points(grid.get_points()), -1, 0)
    # Signed distances in mm, positive inside.
    cylinder = np.minimum(85 - np.hypot(x, y), 65 - np.abs(z))
    shell = 6 - cylinder
    rods = [np.minimum(5 - np.hypot(x - rod_x, y - rod_y), end_z - z) for rod_x, rod_y, end_z in RODS_MM]
    insert = 12 - np.sqrt((x - 30) ** 2 + (y - 40) ** 2 + (z - 30) ** 2)
    plastic_fraction = compute_occupancy(np.maximum.reduce([*rods, shell, insert]))
    voxels = air + compute_occupancy(cylinder) * (liquid - air + plastic_fraction * (plastic - liquid))
    return Volume(voxels + rng.normal(0, 5, grid.shape), grid)


def test_the_route_in_the_guide_registers_a_physical_phantom(tmp_path):
    rng = np.random.default_rng(0)
    rotation = Rotation.from_rotvec([3, -2, 6], degrees=True)
    ct_to_mr = RigidTransform.from_point_pair(np.zeros(3), np.array([12.0, -30, 20]), rotation)
    ct_grid = Grid.from_center((80, 150, 150), (2, 1.4, 1.4), (0, 0, 0))
    mr_grid = Grid.from_center((80, 150, 150), (2, 1.5, 1.5), (10, -25, 20))
    ct = simulate_rod_phantom(ct_grid, RigidTransform(), rng, air=-1000, liquid=5, plastic=125)
    mr = simulate_rod_phantom(mr_grid, ct_to_mr.invert(), rng, air=15, liquid=900, plastic=20)
    factory = SeriesFactory(tmp_path / "in", "QA-7")
    factory.write_series("CT", volume=ct)
    factory.write_series("T2", volume=mr)
    guide = (REPOSITORY_ROOT / "docs/commissioning.md").read_text()
    routes = yaml.safe_load(guide.split("```yaml")[1].split("```")[0])
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(create_config_values(tps_port=1) | {"routes": routes}))

    process = run_regfuse("run", "in", "--out", "out", "--config", "config.yaml", cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "no eyes" in process.stdout
    points_mm = rng.uniform(-50, 50, (100, 3))
    transform = load_transform(next(tmp_path.glob("out/*/transform.npz")))
    assert compute_norms(transform.transform_points(points_mm) - ct_to_mr.transform_points(points_mm)).max() < 0.7
