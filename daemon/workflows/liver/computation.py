"""The part of the liver workflow that runs in a worker."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy.spatial.transform import Rotation

from daemon.config.routes import Role
from daemon.domain.job import TRANSFORM_FILE, Job, SeriesInput
from daemon.reporting.transform_files import load_transform
from daemon.reporting.view_builder import create_case_view
from daemon.workflows.liver.outputs import LiverOutputs
from daemon.workflows.liver.settings import LiverRoute
from daemon.workflows.networks import import_tensorflow, load_route_model
from daemon.workflows.protocol import PreparedSeries
from daemon.workflows.result_builder import CaseRegistration, ResultBuilder
from dicom_io.readers.series import ImageSeries
from dicom_io.readers.structure_sets import read_structure_set, select_newest_rois
from pipeline.core.errors import InvalidInputError
from pipeline.core.grid import Grid
from pipeline.core.stage import Stage
from pipeline.core.transforms import RigidTransform
from pipeline.core.volume import Volume
from pipeline.learning.model_file import Model
from pipeline.liver.ct import LiverCT, preprocess_liver_ct
from pipeline.liver.phantom.patient import LiverPhantom
from pipeline.liver.pose_search import PoseSearch
from pipeline.liver.ultrasound import Segmentation, UltrasoundVolume, resample_to_probe_frame
from pipeline.structures.roi import Roi
from pipeline.visualization.case_view import CaseView

_CT_WINDOW = (90, 320)
_SEGMENTATION_FILE = "segmentation.npz"
_WARM_UP_GENERATION_COUNT = 25
# The levels at which the view draws contours.
_ULTRASOUND_PROBABILITY_LEVEL = 0.5
_CT_VEIN_LEVEL = 0.3

type Segmenter = Callable[[UltrasoundVolume], Segmentation]
_segmenters: dict[str, Segmenter] = {}


@dataclass(frozen=True, eq=False)
class PreparedLiver(PreparedSeries):
    """A CT with its liver and veins, or an ultrasound."""

    liver: LiverCT | None = None


def get_segmenter(model: Model) -> Segmenter:
    """Return the network of `model`, which is built once in each process."""
    import_tensorflow()
    from pipeline.liver.segmenter import UltrasoundSegmenter

    if model.name not in _segmenters:
        _segmenters[model.name] = UltrasoundSegmenter(model)
    return _segmenters[model.name]


def find_liver_rois(series: ImageSeries, series_input: SeriesInput) -> tuple[Roi, list[Roi]]:
    """Return the liver and the vessels among the ROIs on `series`. Raises `InvalidInputError`."""
    frame_uid = series.header.frame_of_reference_uid
    paths = series_input.structure_set_paths
    roi_lists = (read_structure_set(path, frame_uid, series.volume.grid).rois for path in paths)
    rois = [roi for roi in select_newest_rois(roi_lists) if roi.contours_mm]
    liver_pattern, vessel_pattern = series_input.roi_patterns
    livers = [roi for roi in rois if re.search(liver_pattern, roi.name, re.IGNORECASE)]
    if len(livers) != 1:
        raise InvalidInputError(f'{len(livers)} ROIs with contours match "{liver_pattern}"; exactly one must')
    vessels = [roi for roi in rois if roi is not livers[0] and re.search(vessel_pattern, roi.name, re.IGNORECASE)]
    return livers[0], vessels


def prepare_series(series_input: SeriesInput) -> PreparedLiver:
    """Read a series and, if it is the CT, segment its veins and compute its distance maps."""
    series = series_input.read_images()
    if series.header.modality != "CT":
        return PreparedLiver(series)
    return PreparedLiver(series, preprocess_liver_ct(series.volume, *find_liver_rois(series, series_input)))


def segment_ultrasound(
    b_mode: Volume, apex_mm: np.ndarray, model: Model | None
) -> tuple[UltrasoundVolume, Segmentation]:
    """Resample an ultrasound to the frame of its probe, and segment it there."""
    assert model is not None
    ultrasound = resample_to_probe_frame(b_mode, apex_mm, model.card.preprocessing.voxel_spacing_mm)
    return ultrasound, get_segmenter(model)(ultrasound)


def run_warm_up(route: LiverRoute) -> None:
    """Segment a phantom's ultrasound and run a short search."""
    phantom = LiverPhantom()
    ct = preprocess_liver_ct(phantom.simulate_ct(), phantom.create_liver_roi())
    b_mode = phantom.simulate_view(spacing_mm=2).ultrasound.b_mode
    ultrasound, segmentation = segment_ultrasound(b_mode, np.zeros(3), load_route_model(route))
    settings = route.search.model_copy(update={"generation_count": _WARM_UP_GENERATION_COUNT})
    PoseSearch(ct, ultrasound, segmentation, settings).find_best_pose()


def _save_segmentation(segmentation: Segmentation, grid: Grid, job: Job) -> None:
    probabilities = np.stack([segmentation.veins, segmentation.liver]).astype(np.float16)
    path = job.output_directory / _SEGMENTATION_FILE
    np.savez(path, shares=probabilities, origin_mm=grid.origin_mm, steps_mm=grid.spacing_vectors)


def _load_segmentation(job: Job) -> list[Volume]:
    """Load the veins and the liver of the ultrasound as volumes that are positive inside."""
    with np.load(job.output_directory / _SEGMENTATION_FILE) as stored:
        probabilities = stored["shares"].astype(np.float32)
        grid = Grid(probabilities.shape[1:], stored["origin_mm"], stored["steps_mm"])
    return [Volume(channel - _ULTRASOUND_PROBABILITY_LEVEL, grid) for channel in probabilities]


def register_series(prepared: Mapping[Role, PreparedLiver], builder: ResultBuilder) -> CaseRegistration:
    """Segment the ultrasound, search for its pose and compute the metrics."""
    ct = prepared[Role.FIXED].liver
    moving = prepared[Role.MOVING].series
    job = builder.job
    assert ct is not None
    with builder.track_step("segmenting"):
        try:
            ultrasound, segmentation = segment_ultrasound(moving.volume, np.array(moving.header.apex_mm), builder.model)
        except InvalidInputError as error:
            raise InvalidInputError(f"{job.inputs[Role.MOVING].label}: {error}") from None
    with builder.track_step("registering"):
        if previous := builder.load_previous_transforms():
            ct_to_ultrasound = previous[Stage.RIGID]
            metrics = builder.get_previous_metrics()
        else:
            search = PoseSearch(ct, ultrasound, segmentation, cast(LiverRoute, job.route).search)
            ultrasound_to_ct, score_ratio = search.find_best_pose()
            ct_to_ultrasound = ultrasound_to_ct.invert()
            metrics = search.compute_metrics(ultrasound_to_ct, score_ratio)
    _save_segmentation(segmentation, ultrasound.grid, job)
    center_mm = ct.get_liver_points().mean(0)
    centered = RigidTransform.from_point_pair(center_mm, ultrasound.grid.get_corners().mean(0), Rotation.identity())
    transforms = {Stage.UNREGISTERED: centered, Stage.RIGID: ct_to_ultrasound}
    return CaseRegistration(transforms, metrics, center_mm, LiverOutputs)


def create_view(prepared: Mapping[Role, PreparedLiver], job: Job) -> CaseView:
    """Crop the CT to the liver, and center the planes on the part that the ultrasound shows."""
    series = {role: item.series for role, item in prepared.items()}
    ct = prepared[Role.FIXED].liver
    assert ct is not None
    veins, liver = _load_segmentation(job)
    ct_veins = ct.veins.with_voxels(ct.veins.voxels - _CT_VEIN_LEVEL)
    liver_center_mm = liver.with_voxels(liver.voxels > 0).get_nonzero_points().mean(0)
    return create_case_view(
        series,
        job,
        extents_mm={Role.FIXED: ct.grid.get_corners(), Role.MOVING: series[Role.MOVING].volume.grid.get_corners()},
        roi_distance_maps={Role.FIXED: [ct.liver_signed_distance, ct_veins], Role.MOVING: [veins, liver]},
        focus_mm=load_transform(job.output_directory / TRANSFORM_FILE).invert().transform_points(liver_center_mm),
        ct_window=_CT_WINDOW,
    )
