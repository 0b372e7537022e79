"""Worker tasks that register one ultrasound with each of several search settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from daemon.config.routes import Role, Route
from daemon.domain.job import Job
from daemon.tools.training.liver_examples import PHANTOM_APEX_MM, PHANTOM_ULTRASOUND_SPACING_MM
from daemon.workers.tasks import load_prepared_series
from daemon.workflows.liver.computation import segment_ultrasound
from daemon.workflows.networks import load_route_model
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.liver.ct import LiverCT, preprocess_liver_ct
from pipeline.liver.phantom.patient import LiverPhantom
from pipeline.liver.pose_search import PoseSearch
from pipeline.liver.settings import SearchSettings

# Corresponding points in the CT and in the ultrasound.
type Landmarks = tuple[np.ndarray, np.ndarray]
# For each of the settings, the mean target registration error in mm after the global search and after refinement.
type CaseErrors = list[tuple[float, float]]


def _compute_mean_tre_mm(pose: RigidTransform, landmarks: Landmarks) -> float:
    ct_points_mm, ultrasound_points_mm = landmarks
    return float(compute_norms(pose.transform_points(ultrasound_points_mm) - ct_points_mm).mean())


def _evaluate_settings(
    ct: LiverCT,
    b_mode: Volume,
    apex_mm: np.ndarray,
    landmarks: Landmarks,
    route: Route,
    trial_settings: Sequence[SearchSettings],
) -> CaseErrors:
    ultrasound, segmentation = segment_ultrasound(b_mode, apex_mm, load_route_model(route))
    errors = []
    for settings in trial_settings:
        search = PoseSearch(ct, ultrasound, segmentation, settings)
        search_error_mm = _compute_mean_tre_mm(search.global_search_poses[0], landmarks)
        final_error_mm = _compute_mean_tre_mm(search.find_best_pose().pose, landmarks)
        errors.append((search_error_mm, final_error_mm))
    return errors


def evaluate_patient(
    cache_paths: Mapping[Role, Path], job: Job, landmarks: Landmarks, trial_settings: Sequence[SearchSettings]
) -> CaseErrors:
    """Measure the errors of `trial_settings` on the CT and the ultrasound of `job`."""
    prepared = load_prepared_series(cache_paths)
    ct = prepared[Role.FIXED].liver
    ultrasound_series = prepared[Role.MOVING].series
    apex_mm = np.array(ultrasound_series.header.apex_mm)
    return _evaluate_settings(ct, ultrasound_series.volume, apex_mm, landmarks, job.route, trial_settings)


def evaluate_phantom(seed: int, route: Route, trial_settings: Sequence[SearchSettings]) -> CaseErrors:
    """Measure the errors of `trial_settings` on one view of a liver phantom."""
    phantom = LiverPhantom(seed)
    view = phantom.simulate_view(spacing_mm=PHANTOM_ULTRASOUND_SPACING_MM)
    ct = preprocess_liver_ct(phantom.simulate_ct(), phantom.create_liver_roi())
    landmarks = view.create_landmarks()
    return _evaluate_settings(ct, view.ultrasound.b_mode, PHANTOM_APEX_MM, landmarks, route, trial_settings)
