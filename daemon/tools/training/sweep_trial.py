"""The worker task of a sweep: train with one configuration on one fold, and evaluate on the held-out subjects."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from daemon.tools.training.dataset import DatasetConfig, DatasetSplit
from daemon.tools.training.head_examples import TrainingPair, load_training_pair
from daemon.tools.training.model_training import fit_model
from daemon.workflows.head.computation import get_predictor
from pipeline.core.stage import Stage
from pipeline.core.vectors import compute_norms
from pipeline.head.evaluation import compute_head_metrics
from pipeline.head.registration import FieldPredictor, postprocess_head_field
from pipeline.learning.settings import TrainingConfig


def _evaluate_pair(pair: TrainingPair, predictor: FieldPredictor) -> dict[str, float]:
    rigid = pair.registration.rigid
    field = postprocess_head_field(predictor(pair.fixed, pair.moving, rigid), pair.fixed, pair.moving)
    registration = replace(pair.registration, deformable=field)
    metrics = compute_head_metrics(pair.fixed, pair.moving, registration, pair.structures)
    assert metrics.deformation is not None
    values = {
        "mi_gain": metrics.deformation.mutual_information_gain,
        "jacobian_min": metrics.deformation.jacobian.min,
        "jacobian_max": metrics.deformation.jacobian.max,
        "inverse_consistency_mm": metrics.deformation.inverse_consistency_mm.mean,
    }
    dice_gains = [
        agreement[Stage.DEFORMABLE].dice - agreement[Stage.RIGID].dice
        for agreement in metrics.structure_agreement.values()
        if Stage.RIGID in agreement and Stage.DEFORMABLE in agreement
    ]
    if dice_gains:
        values["dice_gain"] = float(np.mean(dice_gains))
    if pair.landmarks_mm is not None:
        fixed_mm, moving_mm = pair.landmarks_mm
        values["rigid_error_mm"] = float(compute_norms(rigid.transform_points(fixed_mm) - moving_mm).mean())
        values["error_mm"] = float(compute_norms(field.transform_points(fixed_mm) - moving_mm).mean())
    return values


def run_trial(
    dataset_config: DatasetConfig, training_config: TrainingConfig, split: DatasetSplit, checkpoint_path: Path
) -> list[dict[str, float]]:
    """Return the metrics of each validation pair, by their column in `sweep.csv`."""
    predictor = get_predictor(fit_model(dataset_config, training_config, split, checkpoint_path))
    return [
        _evaluate_pair(load_training_pair(directory), predictor)
        for subject in split.validation
        for directory in subject.example_directories
    ]
