"""Training of one model."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from daemon.config.schema import Config
from daemon.tools.training.dataset import DatasetConfig, DatasetSplit, iter_splits, list_example_paths
from daemon.tools.training.dataset_builder import DatasetBuilder
from daemon.tools.training.run_environment import MessageCallback, init_work_directory, open_training_pool
from daemon.workflows.networks import import_tensorflow
from pipeline.learning.model_file import Model, ModelCard, TrainingRecord
from pipeline.learning.settings import TrainingConfig

# The validation subjects are one of this many folds.
_MIN_FOLD_COUNT = 2
_MAX_FOLD_COUNT = 5
_LOSS_DECIMALS = 5


def fit_model(
    dataset_config: DatasetConfig,
    training_config: TrainingConfig,
    split: DatasetSplit,
    checkpoint_path: Path,
    *,
    initial_model: Model | None = None,
    report_progress: MessageCallback = lambda _: None,
) -> Model:
    """Train a network in this process on existing examples, and resume from `checkpoint_path` if that file exists."""
    import_tensorflow()
    from pipeline.learning.training import Trainer

    training_paths = list_example_paths(split.training)
    trainer = Trainer(
        training_config,
        dataset_config.preprocessing,
        training_paths,
        list_example_paths(split.validation),
        is_supervised=dataset_config.is_supervised,
        initial_weights=initial_model.weights if initial_model else None,
    )
    trainer.run_epochs(checkpoint_path, report_progress)

    phantom_count = sum(subject.is_phantom for subject in split.training)
    record = TrainingRecord(
        config=training_config,
        is_supervised=dataset_config.is_supervised,
        phantom_count=phantom_count,
        patient_count=len(split.training) - phantom_count,
        example_count=len(training_paths),
        training_losses=tuple(np.round(trainer.training_losses, _LOSS_DECIMALS)),
        validation_losses=tuple(np.round(trainer.validation_losses, _LOSS_DECIMALS)),
    )
    previous_records = initial_model.card.records if initial_model else ()
    card = ModelCard(
        task=dataset_config.task,
        size=training_config.size,
        preprocessing=dataset_config.preprocessing,
        records=(*previous_records, record),
    )
    return Model(card, trainer.best_weights)


def _plot_losses(record: TrainingRecord, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    epochs = range(1, len(record.training_losses) + 1)
    axes.plot(epochs, record.training_losses, ".-", label="training")
    axes.plot(epochs, record.validation_losses, ".-", label="validation (held-out subjects)")
    axes.set(xlabel="epoch", ylabel="loss")
    axes.legend()
    figure.savefig(path, dpi=120)


def train_model(
    input_paths: Sequence[Path],
    output_path: Path,
    dataset_config: DatasetConfig,
    training_config: TrainingConfig,
    *,
    initial_model: Model | None,
    node_config: Config | None,
    print_message: MessageCallback,
    report_progress: MessageCallback,
) -> Model:
    """Train a model, with a fifth of the subjects held out, and write it to `output_path` beside a plot of its losses.

    A run that was interrupted resumes from its work directory, which is deleted at the end.
    """
    work_directory = output_path.with_name(f"{output_path.name}.work")
    plan = {
        "recipe": dataset_config.model_dump(),
        "settings": training_config.model_dump(),
        "start": initial_model.name if initial_model else None,
        "paths": [str(path.resolve()) for path in input_paths],
    }
    init_work_directory(work_directory, plan)
    with open_training_pool(node_config, work_directory) as pool:
        builder = DatasetBuilder(
            dataset_config=dataset_config,
            node_config=node_config,
            pool=pool,
            work_directory=work_directory,
            print_message=print_message,
        )
        subjects = builder.build_subjects(input_paths)

    fold_count = max(_MIN_FOLD_COUNT, min(_MAX_FOLD_COUNT, len(subjects)))
    split = next(iter_splits(subjects, fold_count))
    print_message(f"training on {len(split.training)} subjects, validating on {len(split.validation)}")
    model = fit_model(
        dataset_config,
        training_config,
        split,
        work_directory / "checkpoint.npz",
        initial_model=initial_model,
        report_progress=report_progress,
    )
    model.save(output_path)
    _plot_losses(model.card.records[-1], output_path.with_suffix(".loss.png"))
    shutil.rmtree(work_directory)
    return model
