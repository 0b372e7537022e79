"""Worker tasks that align a pair of heads and write its training examples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import numpy as np

from daemon.config.routes import Role
from daemon.domain.job import Job
from daemon.tools.training.dataset import COMPLETION_FILE, DatasetConfig
from daemon.workers.tasks import load_prepared_series
from daemon.workflows.head.contours import CaseStructures
from pipeline.core.errors import InvalidInputError
from pipeline.core.filters import downsample_and_smooth
from pipeline.core.transforms import RigidTransform, Transform
from pipeline.core.volume import Volume
from pipeline.head.checks import HEAD_CHECKS
from pipeline.head.evaluation import compute_head_metrics
from pipeline.head.network_examples import generate_supervised_examples, generate_unsupervised_examples
from pipeline.head.phantom.patient import HeadPhantom
from pipeline.head.phantom.protocols import Contrast
from pipeline.head.pyramid import HeadPyramid, preprocess_head
from pipeline.head.registration import register_head, register_head_rigid
from pipeline.learning.enums import Task
from pipeline.learning.examples import save_example
from pipeline.quality.checks import Verdict, evaluate_checks
from pipeline.quality.structure_agreement import EvaluationStructures
from pipeline.registration.result import RegistrationResult
from pipeline.structures.surface import RoiSurface, RoiSurfacePair

_PHANTOM_SIZE_RANGE = (0.78, 1.08)
_PHANTOM_WARP_RANGE_MM = (1, 3)
_METAL_PROBABILITY = 0.3
# For MR to CT, one phantom in this many has a T1 instead of a T2.
_T1_PHANTOM_INTERVAL = 3
# Zero keeps the slices of the phantom's protocol.
_SLICE_SPACING_CHOICES_MM = (0, 0, 5.0)
_MAX_FIXED_NOISE_STDDEV = 12
_MAX_MOVING_NOISE_STDDEV = 30
_SLAB_PROBABILITY = 0.35
_SLAB_THICKNESS_RANGE_MM = (60, 100)
_LANDMARK_MARGIN_MM = 6


@dataclass(frozen=True, eq=False)
class TrainingPair:
    """A registered pair of heads, with the references against which a sweep evaluates a network."""

    fixed: HeadPyramid
    moving: HeadPyramid
    registration: RegistrationResult
    structures: EvaluationStructures
    landmarks_mm: tuple[np.ndarray, np.ndarray] | None = None  # fixed, moving


def load_training_pair(directory: Path) -> TrainingPair:
    """Read the pair from which the examples in `directory` were generated."""
    return joblib.load(directory / COMPLETION_FILE)


def _write_examples(
    pair: TrainingPair, ground_truth: Transform | None, config: DatasetConfig, directory: Path, seed: int
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    if ground_truth is not None and config.synthetic_field_count:
        examples = generate_supervised_examples(
            pair.fixed, pair.moving, ground_truth, config.preprocessing, config.synthetic_field_count, seed
        )
    else:
        examples = generate_unsupervised_examples(
            pair.fixed, pair.moving, pair.registration.rigid, config.preprocessing, config.augmentation_factor
        )
    for index, example in enumerate(examples):
        save_example(example, directory / f"{index}.npz")
    partial_path = directory / f"{COMPLETION_FILE}.partial"
    joblib.dump(pair, partial_path)
    partial_path.rename(directory / COMPLETION_FILE)


def write_patient_examples(cache_paths: Mapping[Role, Path], job: Job, config: DatasetConfig, seed: int) -> None:
    """Register the series of `job`, and write their examples to its output directory.

    Raises `InvalidInputError` if the registration fails a quality check, since the network would learn its errors.
    """
    prepared = load_prepared_series(cache_paths)
    fixed = prepared[Role.FIXED]
    moving = prepared[Role.MOVING]
    structures = CaseStructures(fixed.series, moving.series, job, notes=[]).create_evaluation_structures()
    registration = register_head(fixed.pyramid, moving.pyramid, iterative=config.is_supervised)
    metrics = compute_head_metrics(fixed.pyramid, moving.pyramid, registration, structures)
    gate_result = evaluate_checks(HEAD_CHECKS, metrics, job.route.gate)
    if gate_result.verdict is not Verdict.PASSED:
        raise InvalidInputError(gate_result.reason)
    pair = TrainingPair(fixed.pyramid, moving.pyramid, registration, structures)
    _write_examples(pair, registration.deformable, config, job.output_directory, seed)


def _degrade_image(volume: Volume, max_noise_stddev: float, rng: np.random.Generator) -> Volume:
    """Add noise and sometimes thicken the slices, to cover the range of clinical protocols."""
    slice_spacing_mm = float(rng.choice(_SLICE_SPACING_CHOICES_MM))
    volume = downsample_and_smooth(volume, (slice_spacing_mm, 0, 0))
    noise_stddev = max_noise_stddev * rng.random()
    return volume.with_voxels(volume.voxels + noise_stddev * rng.standard_normal(volume.grid.shape, np.float32))


def _crop_to_random_slab(volume: Volume, rng: np.random.Generator) -> Volume:
    """Crop `volume` along the array axis that is closest to the patient's long axis."""
    axis = int(np.abs(volume.grid.direction[:, 2]).argmax())
    slab_size = round(rng.uniform(*_SLAB_THICKNESS_RANGE_MM) / volume.grid.spacing_mm[axis])
    removed_count = volume.grid.shape[axis] - slab_size
    start = rng.integers(removed_count // 4, 3 * removed_count // 4 + 1)
    box = [slice(0, size) for size in volume.grid.shape]
    box[axis] = slice(start, start + slab_size)
    return volume.crop(tuple(box))


def _create_ventricle_surface(phantom: HeadPhantom, contrast: Contrast) -> RoiSurface | None:
    return RoiSurface.from_roi(phantom.create_rois(contrast)[0], phantom.get_grid(contrast))


def write_phantom_examples(config: DatasetConfig, directory: Path, seed: int) -> None:
    """Simulate a pair of images of a random head phantom, and write their examples to `directory`."""
    rng = np.random.default_rng(seed)
    phantom = HeadPhantom(
        seed,
        size=rng.uniform(*_PHANTOM_SIZE_RANGE),
        warp_mm=rng.uniform(*_PHANTOM_WARP_RANGE_MM),
        has_metal=rng.random() < _METAL_PROBABILITY,
    )
    if config.task is Task.MR_TO_CT:
        fixed_phantom = phantom
        fixed_contrast = Contrast.CT
        fixed_modality = "CT"
        fixed_to_ct = RigidTransform()
        moving_contrast = Contrast.T1 if seed % _T1_PHANTOM_INTERVAL == 0 else Contrast.T2
    else:
        # An undistorted T2 from a second study replaces the CT.
        fixed_phantom = replace(phantom, rotation_degrees=0, warp_mm=0)
        fixed_contrast = Contrast.T2
        fixed_modality = "MR"
        fixed_to_ct = fixed_phantom.mr_to_ct.rigid
        moving_contrast = Contrast.T1

    fixed_volume = _degrade_image(fixed_phantom.simulate_image(fixed_contrast), _MAX_FIXED_NOISE_STDDEV, rng)
    moving_volume = _degrade_image(phantom.simulate_image(moving_contrast), _MAX_MOVING_NOISE_STDDEV, rng)
    if rng.random() < _SLAB_PROBABILITY:
        moving_volume = _crop_to_random_slab(moving_volume, rng)
    fixed = preprocess_head(fixed_volume, fixed_modality)
    moving = preprocess_head(moving_volume, "MR")

    surface_pairs = []
    if not config.is_supervised:  # only a sweep evaluates the structures, and a sweep is unsupervised
        fixed_surface = _create_ventricle_surface(fixed_phantom, fixed_contrast)
        moving_surface = _create_ventricle_surface(phantom, moving_contrast)
        if fixed_surface is not None and moving_surface is not None:
            surface_pairs.append(RoiSurfacePair(fixed_surface, moving_surface))

    ct_landmarks_mm, moving_landmarks_mm = phantom.create_landmarks(moving_contrast)
    is_visible = moving.field_of_view.contains_points(moving_landmarks_mm, _LANDMARK_MARGIN_MM)
    fixed_landmarks_mm = fixed_to_ct.invert().transform_points(ct_landmarks_mm[is_visible])
    pair = TrainingPair(
        fixed=fixed,
        moving=moving,
        registration=register_head_rigid(fixed, moving),
        structures=EvaluationStructures(surface_pairs),
        landmarks_mm=(fixed_landmarks_mm, moving_landmarks_mm[is_visible]),
    )
    _write_examples(pair, phantom.mr_to_ct.invert().compose_with(fixed_to_ct), config, directory, seed)
