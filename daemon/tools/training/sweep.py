"""Cross-validation of a grid of training configurations."""

import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from daemon.config.schema import Config
from daemon.reporting.csv_files import write_table
from daemon.system.filesystem import is_present
from daemon.system.hashing import compute_fingerprint
from daemon.tools.training.dataset import DatasetConfig, iter_splits
from daemon.tools.training.dataset_builder import DatasetBuilder
from daemon.tools.training.run_environment import (
    SWEEP_TABLE_FILE,
    TRIALS_DIRECTORY_NAME,
    WORK_DIRECTORY_NAME,
    MessageCallback,
    init_work_directory,
    open_training_pool,
    save_trial_result,
)
from pipeline.learning.settings import TrainingConfig

# The stored keys of `TrainingConfig`.
PARAMETER_COLUMNS = ("size", "batch", "smoothness", "rate")
_PLOT_LABELS = {
    "mi_gain": "mutual information gain",
    "dice_gain": "Dice gain",
    "jacobian_min": "minimum Jacobian determinant",
    "inverse_consistency_mm": "inverse consistency error (mm)",
}
METRIC_COLUMNS = (*_PLOT_LABELS, "jacobian_max", "rigid_error_mm", "error_mm")

_PLOT_FILE = "sweep.png"
_METRIC_DECIMALS = 4
_TRIAL_TASK = "daemon.tools.training.sweep_trial:run_trial"


class _Trial(NamedTuple):
    config: TrainingConfig
    fold_index: int

    @property
    def name(self) -> str:
        return f"{compute_fingerprint([self.config.model_dump_json()])}-{self.fold_index}"

    def get_result_path(self, trials_directory: Path) -> Path:
        return trials_directory / f"{self.name}.json"


def _summarize_trials(config: TrainingConfig, fold_count: int, trials_directory: Path) -> dict[str, Any]:
    """Create the table row of `config`: the mean and the standard deviation of each metric over all pairs."""
    pair_metrics: list[dict[str, float]] = []
    for fold_index in range(fold_count):
        pair_metrics += json.loads(_Trial(config, fold_index).get_result_path(trials_directory).read_text())
    parameters = config.model_dump(mode="json")
    row = {column: parameters[column] for column in PARAMETER_COLUMNS}
    for column in METRIC_COLUMNS:
        values = [metrics[column] for metrics in pair_metrics if column in metrics]
        row[column] = round(float(np.mean(values)), _METRIC_DECIMALS) if values else None
        row[f"{column}_sd"] = round(float(np.std(values)), _METRIC_DECIMALS) if values else None
    return row


def _plot_metrics(rows: Sequence[dict[str, Any]], path: Path) -> None:
    """Plot each metric against lambda, with one curve for each combination of the other parameters."""
    from matplotlib.figure import Figure

    smoothness_weights = sorted({row["smoothness"] for row in rows})
    rows_by_curve = defaultdict(list)
    for row in rows:
        rows_by_curve[row["size"], row["batch"], row["rate"]].append(row)

    figure = Figure((10, 7), layout="constrained")
    for axes, (column, axis_label) in zip(figure.subplots(2, 2).flat, _PLOT_LABELS.items()):
        for (size, batch_size, learning_rate), curve_rows in sorted(rows_by_curve.items()):
            measured_rows = [row for row in curve_rows if row[column] is not None]
            axes.errorbar(
                x=[smoothness_weights.index(row["smoothness"]) for row in measured_rows],
                y=[row[column] for row in measured_rows],
                yerr=[row[f"{column}_sd"] for row in measured_rows],
                marker="o",
                capsize=3,
                label=f"{size}, batch size {batch_size}, learning rate {learning_rate:g}",
            )
        axes.set(xlabel="lambda", ylabel=axis_label)
        axes.set_xticks(range(len(smoothness_weights)), [str(weight) for weight in smoothness_weights])
    figure.axes[0].legend(fontsize="small")
    figure.savefig(path, dpi=110)


def run_sweep(
    input_paths: Sequence[Path],
    output_directory: Path,
    dataset_config: DatasetConfig,
    training_configs: Sequence[TrainingConfig],
    *,
    fold_count: int,
    node_config: Config | None,
    print_message: MessageCallback,
) -> list[dict[str, Any]]:
    """Cross-validate each of `training_configs`, write `sweep.csv` and `sweep.png`, and return the table's rows.

    Trials whose results are already in `output_directory` are not repeated.
    """
    work_directory = output_directory / WORK_DIRECTORY_NAME
    trials_directory = output_directory / TRIALS_DIRECTORY_NAME
    plan = {
        "recipe": dataset_config.model_dump(),
        "folds": fold_count,
        "paths": [str(path.resolve()) for path in input_paths],
    }
    init_work_directory(trials_directory, plan)
    work_directory.mkdir(mode=0o700, exist_ok=True)

    distinct_configs = dict.fromkeys(training_configs)
    trials = [_Trial(config, fold_index) for config in distinct_configs for fold_index in range(fold_count)]
    pending_trials = [trial for trial in trials if not is_present(trial.get_result_path(trials_directory))]
    if pending_trials:
        with open_training_pool(node_config, work_directory) as pool:
            builder = DatasetBuilder(
                dataset_config=dataset_config,
                node_config=node_config,
                pool=pool,
                work_directory=work_directory,
                print_message=print_message,
            )
            splits = list(iter_splits(builder.build_subjects(input_paths), fold_count))
            futures = {}
            for trial in pending_trials:
                split = splits[trial.fold_index]
                checkpoint_path = work_directory / f"{trial.name}.npz"
                futures[trial] = pool.submit_task(_TRIAL_TASK, dataset_config, trial.config, split, checkpoint_path)
            for trial_number, (trial, future) in enumerate(futures.items(), 1):
                save_trial_result(pool.wait_for_result(future), trial.get_result_path(trials_directory), work_directory)
                print_message(f"trial {trial_number} of {len(futures)} finished")

    rows = [_summarize_trials(config, fold_count, trials_directory) for config in training_configs]
    write_table(rows, output_directory / SWEEP_TABLE_FILE)
    _plot_metrics(rows, output_directory / _PLOT_FILE)
    shutil.rmtree(work_directory)
    return rows
