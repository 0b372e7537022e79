"""What a job sends of one real registration. Releases and follow-ups use its stored result and never register."""

import shutil
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread, uid

from daemon.config.routes import Role
from daemon.domain.job import FollowUpJob, NewJob, ParentResult, Release, ReleaseJob, ReleaseScope, SeriesInput
from daemon.domain.series import Instance
from daemon.reporting.transform_files import load_transform
from daemon.workflows.head import computation
from daemon.workflows.head.contours import CaseStructures
from daemon.workflows.processing import process_case, write_report
from daemon.workflows.registry import get_workflow, load_quality_record, parse_quality_record, validate_route
from dicom_io.readers.files import read_header
from dicom_io.readers.series import read_series_directory
from pipeline.core.errors import InvalidInputError
from pipeline.core.resampling import resample_volume
from pipeline.core.stage import Stage
from pipeline.head.evaluation import compute_head_metrics
from tests.support.dicom_files import list_dicom_files
from tests.support.results import extract_pdf_text
from tests.support.series_factory import write_dose
from tests.upgrade.harness import ARCHIVE_PATH, RESULTS_PATH, get_rigid_matrix

pytestmark = pytest.mark.integration
WORKFLOW = get_workflow("head")
REGISTRATION_OUTPUTS = ("rigid_registration", "deformable_registration")
RIGID_FAILURE = {"min_brain_detail": 9}
FIELD_FAILURE = {"max_displacement_mm": 0.5}
TARGET_FAILURE = {"max_target_shift_mm": 0}


def create_route(outputs=REGISTRATION_OUTPUTS, **tolerances):
    inputs = {"fixed": {"modality": "CT"}, "moving": {"modality": "MR"}, "contours": {}, "dose": {}}
    values = {"name": "head", "inputs": inputs, "send": {"tps": outputs}, "gate": tolerances}
    return validate_route(values)


def run_job(job, prepared):
    job.output_directory.mkdir()
    return process_case(WORKFLOW, prepared, job)


@pytest.fixture(scope="module")
def first_job(phantom_directory, tmp_path_factory):
    inputs = {}
    for role, name in zip(Role, ("ct", "t2")):
        instances = [Instance(read_header(path), path, "") for path in list_dicom_files(phantom_directory / name)]
        inputs[role] = SeriesInput(name, name, tuple(instances))
    return NewJob(
        route=create_route([*REGISTRATION_OUTPUTS, "rigid_mr", "dose"]),
        inputs=inputs,
        weighting="T2",
        attachment_paths={
            "fixed": (phantom_directory / "ct_rtstruct.dcm",),
            "moving": (phantom_directory / "t2_rtstruct.dcm",),
            "dose": (),
        },
        output_directory=tmp_path_factory.mktemp("processing") / "first",
    )


@pytest.fixture(scope="module")
def prepared(first_job):
    return {role: WORKFLOW.prepare_series(series_input) for role, series_input in first_job.inputs.items()}


@pytest.fixture(scope="module")
def structures(first_job, prepared):
    return CaseStructures(*(prepared[role].series for role in Role), first_job, [])


@pytest.fixture(scope="module")
def registration(prepared, structures):
    return computation.register_head(*(prepared[role].pyramid for role in Role), structures.guiding_rois)


@pytest.fixture(scope="module")
def run_new_job(prepared, registration, structures):
    """A function that runs a new job without repeating the registration and the metrics of its rigid optimum."""
    pyramids = (prepared[role].pyramid for role in Role)
    metrics = compute_head_metrics(*pyramids, registration, structures.create_evaluation_structures())

    def run_with_stored_registration(job):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(computation, "register_head", lambda *arguments, **options: registration)
            monkeypatch.setattr(computation, "compute_head_metrics", lambda *arguments: metrics)
            return run_job(job, prepared)

    return run_with_stored_registration


@pytest.fixture(scope="module")
def first_result(first_job, run_new_job):
    result = run_new_job(first_job)
    assert result.outcome == "deformable"
    return result


@pytest.fixture(scope="module")
def rigid_only_job(first_job, tmp_path_factory):
    route = create_route([*REGISTRATION_OUTPUTS, "deformed_mr"], **FIELD_FAILURE)
    return replace(first_job, route=route, output_directory=tmp_path_factory.mktemp("processing") / "rigid-only")


@pytest.fixture(scope="module")
def rigid_only_result(rigid_only_job, run_new_job):
    return run_new_job(rigid_only_job)


@pytest.fixture(scope="module")
def held_job(first_job, run_new_job, tmp_path_factory):
    """A job that has run, and has failed a rigid and a deformable check."""
    route = create_route(**RIGID_FAILURE, **FIELD_FAILURE)
    job = replace(first_job, route=route, output_directory=tmp_path_factory.mktemp("processing") / "held")
    assert run_new_job(job).verdict == "held"
    return job


@pytest.fixture(scope="module")
def released_job(held_job, prepared, tmp_path_factory):
    """The release of `held_job` with its field, which has run."""
    job = create_release_job(held_job, ReleaseScope.DEFORMABLE, tmp_path_factory.mktemp("processing") / "released")
    run_job(job, prepared)
    return job


@pytest.fixture(scope="module")
def late_contours_path(phantom_directory, tmp_path_factory):
    """The structure set of the MR with one new target, and without the ROI that guided the registration."""
    dataset = dcmread(phantom_directory / "t2_rtstruct.dcm")
    dataset.StructureSetROISequence[0].ROIName = "Late PTV"
    path = tmp_path_factory.mktemp("contours") / "late.dcm"
    dataset.save_as(path)
    return path


@pytest.fixture(autouse=True)
def forbid_registration(first_result, monkeypatch):
    monkeypatch.setattr(computation, "register_head", pytest.fail)


def create_release_job(reviewed_job, scope, output_directory):
    release = Release(scope, "released by physicist", reviewed_job.output_directory)
    return replace(ReleaseJob(**vars(reviewed_job), release=release), output_directory=output_directory)


def create_follow_up_job(parent_job, contours_path, output_directory, scope=None, **route_options):
    return FollowUpJob(
        route=create_route(["structures", "report"], **route_options),
        inputs=parent_job.inputs,
        weighting=parent_job.weighting,
        attachment_paths=parent_job.attachment_paths | {"moving": (contours_path,)},
        output_directory=output_directory,
        parent=ParentResult(parent_job.output_directory, frozenset({"moving"})),
        release=scope and Release(scope, "released by dosimetrist", None),
    )


def read_sent_matrix(result):
    """Return the matrix of the Spatial Registration, from fixed to moving."""
    return np.linalg.inv(get_rigid_matrix(dcmread(result.files["rigid_registration"][0].path)))


def read_description(result, output_name):
    return dcmread(result.files[output_name][0].path).SeriesDescription


def assert_inherited(job):
    """Assert that the follow-up `job` has the decision, the registration metrics and the stages of its parent."""
    parent = load_quality_record(job.parent.directory)
    record = load_quality_record(job.output_directory)
    for name in ("verdict", "gate_verdict", "is_overridden", "reason", "outcome", "rigid"):
        assert getattr(record, name) == getattr(parent, name), name
    for check in parent.checks:
        assert check in record.checks or (check.target_name and check.passed)
    contour_metrics = {"structure_agreement": True, "deformation": {"targets"}}
    assert record.metrics.model_dump(exclude=contour_metrics) == parent.metrics.model_dump(exclude=contour_metrics)
    for name in ("transform.npz", *(f"stage-{stage}.npz" for stage in Stage)):
        with np.load(job.output_directory / name) as stored, np.load(job.parent.directory / name) as expected:
            np.testing.assert_equal(dict(stored), dict(expected))


def test_a_passed_case_sends_scores_and_shows_one_rigid_transform(
    first_job, first_result, prepared, registration, structures
):
    closest_rigid = registration.deformable.rigid
    assert not np.allclose(closest_rigid.matrix, registration.rigid.matrix, atol=0.01)
    record = parse_quality_record(first_result.quality_json)
    shown = WORKFLOW.create_view(prepared, first_job).transforms
    for matrix in (read_sent_matrix(first_result), record.rigid.matrix, shown[Stage.RIGID].matrix):
        assert np.allclose(matrix, closest_rigid.matrix, atol=1e-5)
    assert np.array_equal(shown[Stage.DEFORMABLE].displacements_mm, registration.deformable.displacements_mm)

    expected = compute_head_metrics(
        *(prepared[role].pyramid for role in Role),
        replace(registration, rigid=closest_rigid),
        structures.create_evaluation_structures(),
    )
    metrics = record.metrics
    assert metrics.high_pass_mutual_information == expected.high_pass_mutual_information
    assert metrics.mirrored_mi_ratio == pytest.approx(expected.mirrored_mi_ratio)
    assert metrics.brain_overlap_ml == expected.brain_overlap_ml
    assert metrics.structure_agreement == expected.structure_agreement
    expected_mi = expected.image_similarity[Stage.RIGID].mutual_information
    assert metrics.image_similarity[Stage.RIGID].mutual_information == pytest.approx(expected_mi, rel=0.005)


def test_a_rejected_field_does_not_affect_the_rigid_result(rigid_only_result, registration):
    assert rigid_only_result.verdict == "rigid only"
    assert np.allclose(read_sent_matrix(rigid_only_result), registration.rigid.matrix, atol=1e-5)


def test_the_rigid_optimum_is_sent_if_the_closest_rigid_transform_fails_a_check(
    first_job, run_new_job, registration, monkeypatch, tmp_path
):
    def rescore_with_failure(fixed, moving, metrics, *arguments):
        return metrics.model_copy(update={"high_pass_mutual_information": 0.0})

    monkeypatch.setattr(computation, "rescore_rigid_stage", rescore_with_failure)
    result = run_new_job(replace(first_job, route=create_route(), output_directory=tmp_path / "new"))
    assert result.verdict == "passed"
    assert result.outcome == "deformable"
    assert np.allclose(read_sent_matrix(result), registration.rigid.matrix, atol=1e-5)


def test_a_result_names_the_outputs_that_replace_deformable_ones(first_result, rigid_only_result):
    assert first_result.substitutes == {}
    assert rigid_only_result.substitutes == {"deformed_mr": "rigid_mr", "deformable_registration": "rigid_registration"}
    assert rigid_only_result.files["deformable_registration"] == rigid_only_result.files["rigid_registration"]
    assert read_description(rigid_only_result, "deformed_mr").startswith("RIGID MR")


def test_a_deformable_release_of_a_rigid_only_result_sends_the_field_and_the_same_rigid_stage(
    rigid_only_job, rigid_only_result, prepared, registration, tmp_path
):
    job = create_release_job(rigid_only_job, ReleaseScope.DEFORMABLE, tmp_path / "new")
    result = run_job(replace(job, route=create_route([*REGISTRATION_OUTPUTS, "rigid_mr"], **FIELD_FAILURE)), prepared)
    assert result.verdict == "passed"
    assert result.outcome == "deformable"
    assert result.substitutes == {}
    assert result.files["deformable_registration"][0].sop_class_uid == uid.DeformableSpatialRegistrationStorage
    assert "RELEASED" in read_description(result, "deformable_registration")
    sent = load_transform(job.output_directory / "transform.npz")
    assert np.array_equal(sent.displacements_mm, registration.deformable.displacements_mm)

    assert np.array_equal(read_sent_matrix(result), read_sent_matrix(rigid_only_result))
    rigid_mr = read_series_directory(job.output_directory / "rigid_mr").volume
    expected = resample_volume(prepared[Role.MOVING].series.volume, rigid_mr.grid, registration.rigid)
    assert np.abs(rigid_mr.voxels - expected.voxels).mean() < 0.5


@pytest.mark.parametrize("tolerances", [RIGID_FAILURE | FIELD_FAILURE, RIGID_FAILURE], ids=["same", "widened"])
def test_a_release_of_all_withholds_a_field_that_failed_a_check(held_job, prepared, tmp_path, tolerances):
    held_record = load_quality_record(held_job.output_directory)
    assert held_record.has_failed_deformable_check
    assert held_record.selected_stage == "rigid"
    assert "min_brain_detail" in held_record.reason
    assert "max_displacement_mm" in held_record.reason
    job = create_release_job(held_job, ReleaseScope.ALL, tmp_path / "new")
    result = run_job(replace(job, route=create_route(**tolerances)), prepared)
    assert result.verdict == "rigid only"
    assert result.outcome == "rigid"
    assert result.substitutes == {"deformable_registration": "rigid_registration"}
    assert np.allclose(read_sent_matrix(result), held_record.rigid.matrix, atol=1e-5)


@pytest.mark.parametrize(
    "tolerances", [RIGID_FAILURE, FIELD_FAILURE | {"enabled": False}], ids=["rigid failure", "gate disabled"]
)
def test_a_release_of_all_sends_a_field_that_the_gate_did_not_reject(first_job, prepared, tmp_path, tolerances):
    job = create_release_job(first_job, ReleaseScope.ALL, tmp_path / "new")
    result = run_job(replace(job, route=create_route(**tolerances)), prepared)
    assert result.outcome == "deformable"
    assert not parse_quality_record(result.quality_json).has_failed_deformable_check


def test_a_follow_up_of_a_released_case_inherits_its_verdict_marks_and_metrics(
    released_job, prepared, late_contours_path, tmp_path
):
    job = create_follow_up_job(released_job, late_contours_path, tmp_path / "new")
    result = run_job(job, prepared)
    assert_inherited(job)
    record = parse_quality_record(result.quality_json)
    assert record.is_overridden
    assert record.gate_verdict == "held"
    assert record.metrics.guided_by == ("Ventricles",)
    assert record.metrics.second_best_score_ratio > 0
    assert [check.key for check in record.checks if not check.passed] == [*RIGID_FAILURE, *FIELD_FAILURE]
    shifted_targets = [check.target_name for check in record.checks if check.key == "max_target_shift_mm"]
    assert shifted_targets == ["GTV (fixed)", "GTV (moving)", "Late PTV (moving)"]
    assert read_description(result, "structures") == "DEFORMED ROIs from t2 RELEASED [regfuse]"

    write_report(WORKFLOW, prepared, job, keep_view=False)
    text = extract_pdf_text(job.output_directory / "report.pdf")
    assert "RELEASED BY A PERSON" in text
    assert "Released by physicist" in text
    assert text.count("FAILED") == 2
    assert "PASSED" not in text
    assert "RELEASED" in read_description(result, "report")


@pytest.mark.parametrize("scope", [None, ReleaseScope.DEFORMABLE])
def test_a_follow_up_of_a_rigid_only_case_stays_rigid_only(
    rigid_only_job, rigid_only_result, prepared, late_contours_path, tmp_path, scope
):
    job = create_follow_up_job(rigid_only_job, late_contours_path, tmp_path / "new", scope, **TARGET_FAILURE)
    result = run_job(job, prepared)
    assert result.verdict == "rigid only"
    assert result.reason.endswith(rigid_only_result.reason)
    assert read_description(result, "structures") == "RIGID ROIs from t2 [regfuse]"
    if scope is None:
        assert_inherited(job)


def test_a_follow_up_is_held_for_its_new_target_alone(first_job, prepared, late_contours_path, tmp_path):
    job = create_follow_up_job(first_job, late_contours_path, tmp_path / "new", **TARGET_FAILURE, **RIGID_FAILURE)
    result = run_job(job, prepared)
    assert result.verdict == "held"
    failed_checks = [check for check in parse_quality_record(result.quality_json).checks if not check.passed]
    assert [check.target_name for check in failed_checks] == ["Late PTV (moving)"]
    assert failed_checks[0].failure_message in result.reason


def test_a_release_maps_a_failed_target_through_the_field_that_was_sent(
    first_job, prepared, late_contours_path, tmp_path
):
    job = create_follow_up_job(first_job, late_contours_path, tmp_path / "new", ReleaseScope.ALL, **TARGET_FAILURE)
    result = run_job(job, prepared)
    assert result.outcome == "deformable"
    assert "RELEASED" in read_description(result, "structures")


def test_the_review_of_a_follow_up_keeps_the_field_that_was_released_with_its_parent(
    released_job, prepared, late_contours_path, tmp_path
):
    waiting_job = create_follow_up_job(released_job, late_contours_path, tmp_path / "waiting")
    waiting_result = run_job(replace(waiting_job, requires_review=True), prepared)
    assert waiting_result.verdict == "held"
    assert parse_quality_record(waiting_result.quality_json).selected_stage == "deformable"
    job = create_follow_up_job(released_job, late_contours_path, tmp_path / "new", ReleaseScope.ALL)
    result = run_job(job, prepared)
    assert read_description(result, "structures") == "DEFORMED ROIs from t2 RELEASED [regfuse]"


@pytest.mark.parametrize(("name", "verdict"), [("2-700860d2", "passed"), ("5-492c077e", "rigid only")])
def test_a_follow_up_inherits_from_a_result_of_the_last_release(
    first_job, prepared, late_contours_path, tmp_path, name, verdict
):
    member_prefix = f"{RESULTS_PATH}/{name}/"
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path, (item for item in archive if item.name.startswith(member_prefix)), filter="data")
    parent_job = replace(first_job, output_directory=tmp_path / member_prefix)
    job = create_follow_up_job(parent_job, late_contours_path, tmp_path / "new")
    assert run_job(job, prepared).verdict == verdict
    assert_inherited(job)


def test_a_later_dose_is_drawn_at_its_position_on_the_transform_that_was_sent(first_job, prepared, tmp_path):
    center_mm = prepared[Role.FIXED].pyramid.head.center_mm + np.array([20, -15, 0])
    dose_path = write_dose(dcmread(prepared[Role.FIXED].series.paths[0]), center_mm, tmp_path / "dose.dcm")
    job = FollowUpJob(**vars(first_job), parent=ParentResult(first_job.output_directory, frozenset({"dose"})))
    job = replace(
        job, attachment_paths=job.attachment_paths | {"dose": (dose_path,)}, output_directory=tmp_path / "new"
    )
    result = run_job(job, prepared)
    assert list(result.files) == ["dose"]
    sent, used = (load_transform(item.output_directory / "transform.npz") for item in (first_job, job))
    assert np.array_equal(sent.displacements_mm, used.displacements_mm)

    # The isodose lines are the only colored pixels, apart from a legend that is the same in every frame.
    is_colored = np.array([np.ptp(dcmread(file.path).pixel_array, axis=-1) > 0 for file in result.files["dose"]])
    grid = read_series_directory(first_job.output_directory / "rigid_mr").volume.grid  # that of the captures too
    points_mm = grid.index_to_physical(np.argwhere(is_colored & ~is_colored.all(0)))
    assert np.allclose((points_mm.min(0) + points_mm.max(0)) / 2, center_mm, atol=grid.spacing_mm.max())


def test_a_rigid_release_sends_the_reviewed_rigid_transform_and_is_marked_as_overridden(first_job, prepared, tmp_path):
    release = Release(ReleaseScope.RIGID, "released by physicist", first_job.output_directory)
    result = run_job(
        replace(ReleaseJob(**vars(first_job), release=release), output_directory=tmp_path / "new"), prepared
    )
    record = parse_quality_record(result.quality_json)
    assert record.outcome == "rigid"
    assert record.is_overridden
    assert record.reason.startswith("released by physicist")
    assert np.array_equal(record.rigid.matrix, load_transform(first_job.output_directory / "stage-rigid.npz").matrix)


@pytest.mark.parametrize("missing_file", ["quality.json", "stage-rigid.npz", "stage-deformable.npz"])
def test_a_release_fails_if_a_file_of_the_reviewed_result_is_missing(first_job, prepared, tmp_path, missing_file):
    reviewed_directory = shutil.copytree(first_job.output_directory, tmp_path / "reviewed")
    (reviewed_directory / missing_file).unlink()
    job = ReleaseJob(**vars(first_job), release=Release(ReleaseScope.ALL, "", reviewed_directory))
    with pytest.raises(InvalidInputError, match="is missing"):
        run_job(replace(job, output_directory=tmp_path / "new"), prepared)
