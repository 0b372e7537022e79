"""The part of the head workflow that runs in a worker."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from daemon.config.routes import Role
from daemon.domain.job import TRANSFORM_FILE, Job, SeriesInput
from daemon.reporting.transform_files import load_transform
from daemon.reporting.view_builder import create_case_view
from daemon.workflows.head.contours import CaseStructures
from daemon.workflows.head.outputs import HeadOutputs
from daemon.workflows.head.settings import HeadRoute
from daemon.workflows.networks import import_tensorflow, load_route_model
from daemon.workflows.protocol import PreparedSeries
from daemon.workflows.result_builder import CaseRegistration, ResultBuilder
from pipeline.core.grid import Grid
from pipeline.core.stage import Stage
from pipeline.core.transforms import RigidTransform, Transform
from pipeline.head.checks import HEAD_CHECKS
from pipeline.head.evaluation import compute_head_metrics, get_stage_transforms, rescore_rigid_stage, rescore_structures
from pipeline.head.metrics import HeadMetrics
from pipeline.head.parameters import MAX_CONTOUR_DISTANCE_MM
from pipeline.head.phantom.patient import HeadPhantom
from pipeline.head.pyramid import HeadPyramid, preprocess_head
from pipeline.head.registration import FieldPredictor, register_head
from pipeline.learning.model_file import Model
from pipeline.quality.checks import Tolerances, evaluate_checks
from pipeline.quality.structure_agreement import EvaluationStructures
from pipeline.structures.surface import RoiSurfacePair
from pipeline.visualization.case_view import CaseView

_MAX_EXPECTED_ROTATION_DEGREES = 60
_VIEW_MARGIN_MM = 12
# A sagittal plane through the midline would show little.
_FOCUS_OFFSET_MM = np.array([12, 0, 0])

_predictors: dict[str, FieldPredictor] = {}


@dataclass(frozen=True, eq=False)
class PreparedHead(PreparedSeries):
    """A head series with its masks and image pyramid."""

    pyramid: HeadPyramid


def get_predictor(model: Model) -> FieldPredictor:
    """Return the network of `model`, which is built once in each process."""
    import_tensorflow()
    from pipeline.head.network_predictor import DisplacementPredictor

    if model.name not in _predictors:
        _predictors[model.name] = DisplacementPredictor(model)
    return _predictors[model.name]


def prepare_series(series_input: SeriesInput) -> PreparedHead:
    """Read a series, segment the head and build its pyramid."""
    series = series_input.read_images()
    return PreparedHead(series, preprocess_head(series.volume, series.header.modality))


def run_warm_up(route: HeadRoute) -> None:
    """Register and evaluate a coarse phantom."""
    phantom = HeadPhantom(resolution="quick")
    model = load_route_model(route)
    pyramids = []
    for contrast, modality in (("CT", "CT"), ("T2", "MR")):
        volume = phantom.simulate_image(contrast)
        pyramids.append(preprocess_head(volume.with_voxels(volume.voxels.astype(np.int16)), modality))
    fixed, moving = pyramids
    registration = register_head(fixed, moving, predictor=get_predictor(model) if model else None)
    compute_head_metrics(fixed, moving, registration, EvaluationStructures())


def _iter_notes(metrics: HeadMetrics, rigid: RigidTransform, job: Job, sent_stage: Stage) -> Iterator[str]:
    rotation_degrees = np.degrees(rigid.rotation.magnitude())
    if rotation_degrees > _MAX_EXPECTED_ROTATION_DEGREES:
        yield f"the head is rotated by {rotation_degrees:.0f} degrees; PatientPosition of one series may be wrong"
    for role, centers_mm in metrics.eye_centers_mm.items():
        if not centers_mm:
            yield f"no eyes were found in {job.inputs[Role(role)].label}"
    for name, by_stage in metrics.structure_agreement.items():
        agreement = by_stage.get(sent_stage) or by_stage.get(Stage.RIGID)
        if agreement and agreement.mean_distance_mm > MAX_CONTOUR_DISTANCE_MM:
            yield f'the mean distance to agreement of "{name}" is {agreement.mean_distance_mm:.1f} mm'


def _is_within_tolerance(metrics: HeadMetrics, tolerances: Tolerances) -> bool:
    return all(check.passed for check in evaluate_checks(HEAD_CHECKS, metrics, tolerances).checks)


def _register_and_evaluate(
    fixed: HeadPyramid,
    moving: HeadPyramid,
    guiding_rois: Sequence[RoiSurfacePair],
    structures: EvaluationStructures,
    builder: ResultBuilder,
) -> tuple[dict[Stage, Transform], HeadMetrics]:
    """Return the transform of each stage, and the metrics of exactly these transforms.

    The rigid transform closest to a sound field is more accurate than the rigid optimum, so it becomes the rigid stage
    if every check passes with both. The verdict is therefore always that of the optimum, which no field can affect.
    """
    route = cast(HeadRoute, builder.job.route)
    with builder.track_step("registering"):
        predictor = get_predictor(builder.model) if builder.model else None
        registration = register_head(fixed, moving, guiding_rois, predictor=predictor, iterative=route.is_iterative)
    with builder.track_step("checking"):
        transforms = get_stage_transforms(fixed, moving, registration)
        metrics = compute_head_metrics(fixed, moving, registration, structures)
        if registration.deformable is None or not _is_within_tolerance(metrics, route.gate):
            return transforms, metrics
        closest_rigid = registration.deformable.rigid
        closest_metrics = rescore_rigid_stage(fixed, moving, metrics, registration.rigid, closest_rigid, structures)
        if not _is_within_tolerance(closest_metrics, route.gate):
            return transforms, metrics
        return transforms | {Stage.RIGID: closest_rigid}, closest_metrics


def register_series(prepared: Mapping[Role, PreparedHead], builder: ResultBuilder) -> CaseRegistration:
    """Read the contours, register the heads and compute the metrics."""
    fixed = prepared[Role.FIXED]
    moving = prepared[Role.MOVING]
    job = builder.job
    with builder.track_step("contours"):
        structures = CaseStructures(fixed.series, moving.series, job, builder.record.notes)
        evaluation_structures = structures.create_evaluation_structures()
    if transforms := builder.load_previous_transforms():
        with builder.track_step("checking"):
            metrics = rescore_structures(
                fixed.pyramid, moving.pyramid, builder.get_previous_metrics(), transforms, evaluation_structures
            )
    else:
        transforms, metrics = _register_and_evaluate(
            fixed.pyramid, moving.pyramid, structures.guiding_rois, evaluation_structures, builder
        )
    return CaseRegistration(
        transforms,
        metrics,
        fixed.pyramid.head.center_mm,
        partial(HeadOutputs, rois=structures.rois, eyes=fixed.pyramid.eyes),
        partial(_iter_notes, metrics, transforms[Stage.RIGID].rigid, job),
    )


def create_view(prepared: Mapping[Role, PreparedHead], job: Job) -> CaseView:
    """Crop both series to the head, and center the planes on the first target or else on the brain."""
    series = {role: item.series for role, item in prepared.items()}
    head = prepared[Role.FIXED].pyramid.head
    transform = load_transform(job.output_directory / TRANSFORM_FILE)
    is_covered = series[Role.MOVING].volume.grid.contains_points(transform.transform_points(head.body_points_mm))
    displayed_mm = {
        Role.FIXED: head.body_points_mm[is_covered | head.is_brain],
        Role.MOVING: prepared[Role.MOVING].pyramid.head.body_points_mm,
    }
    extents_mm = {
        role: Grid.from_points(points_mm if len(points_mm) else head.body_points_mm, 1, _VIEW_MARGIN_MM).get_corners()
        for role, points_mm in displayed_mm.items()
    }
    structures = CaseStructures(series[Role.FIXED], series[Role.MOVING], job, [])
    brain_mm = head.body_points_mm[is_covered & head.is_brain]
    focus_mm = (brain_mm.mean(0) if len(brain_mm) else head.center_mm) + _FOCUS_OFFSET_MM
    if targets := structures.create_target_surfaces(Role.FIXED, 1):
        focus_mm = targets[0].interior_points_mm.mean(0)
    elif targets := structures.create_target_surfaces(Role.MOVING, 1):
        focus_mm = transform.rigid.invert().transform_points(targets[0].interior_points_mm.mean(0))
    distance_maps = {role: structures.create_display_maps(role) for role in Role}
    return create_case_view(series, job, extents_mm=extents_mm, roi_distance_maps=distance_maps, focus_mm=focus_mm)
