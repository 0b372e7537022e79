"""The commands that train networks and tune their parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from daemon.cli.environment import load_config_or_exit
from daemon.cli.output import EXIT_USAGE, exit_with_error, print_message, print_table, stderr
from pipeline.learning.enums import NetworkSize, Optimizer, Preset, Task

commands = typer.Typer()

_SHIPPED_MODEL_KEYWORD = "shipped"
_MR_TO_CT_SMOOTHNESS_WEIGHT = 2.0
_DEFAULT_SMOOTHNESS_WEIGHT = 0.1
_PRINTED_COST_ROW_COUNT = 10
# The option that sets each field of the settings models, for validation messages.
_OPTION_NAMES = {
    "augmentation_factor": "--augment",
    "batch_size": "--batch",
    "cost": "--cost",
    "dropout_rate": "--dropout",
    "learning_rate": "--rate",
    "seed": "--seed",
    "size": "--size",
    "smoothness_weight": "--lambda",
}

DirectoriesArgument = Annotated[
    list[Path] | None, typer.Argument(exists=True, description="Directories with the DICOM files of many patients.")
]
TaskOption = Annotated[
    Task, typer.Option("--task", description="mr-to-mr registers T1 to T2; liver-ultrasound segments an ultrasound.")
]
HeadPresetOption = Annotated[
    Literal["whole-head", "whole-head-fine", "thesis"],
    typer.Option("--preset", description="The preprocessing of a head network's input."),
]
AugmentationOption = Annotated[
    int, typer.Option("--augment", description="Orientations of each pair, or views of each phantom: 1, 4, 12 or 20.")
]
PhantomCountOption = Annotated[int, typer.Option("--phantoms", ge=0, description="Add this many digital phantoms.")]
EpochCountOption = Annotated[int, typer.Option("--epochs", ge=1, description="Passes over the training examples.")]
OptionalConfigOption = Annotated[
    Path | None, typer.Option("--config", description="Use the routes and workers of this file.")
]


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Convert expected errors to a message and an exit status."""
    from pydantic import ValidationError

    from daemon.system.logs import silence_library_logs
    from daemon.workers.errors import CaseFailedError, WorkerInternalError, WorkerLostError
    from pipeline.core.errors import InvalidInputError

    silence_library_logs()
    try:
        yield
    except ValidationError as error:
        lines = []
        for details in error.errors():
            field_name = str(details["loc"][0])
            lines.append(f"{_OPTION_NAMES.get(field_name, field_name)} {details['input']}: {details['msg']}")
        exit_with_error("\n".join(lines), EXIT_USAGE)
    except (InvalidInputError, WorkerInternalError, WorkerLostError, CaseFailedError, OSError) as error:
        exit_with_error(error)


def _split_list(text: str) -> list[str]:
    return [value.strip() for value in text.split(",")]


def _print_best_cost_rows(rows: Sequence[dict[str, Any]]) -> None:
    best_rows = rows[:_PRINTED_COST_ROW_COUNT]
    # The cost functions have different parameters, so a row can lack some columns.
    empty_row = dict.fromkeys(column for row in best_rows for column in row)
    print_table([empty_row | row for row in best_rows], *empty_row)


@commands.command("train")
def train_network(
    output_path: Annotated[Path, typer.Option("--out", dir_okay=False, description="The model file to write.")],
    directories: DirectoriesArgument = None,
    task: TaskOption = Task.MR_TO_CT,
    initial_model_source: Annotated[
        str | None, typer.Option("--from", description='Fine-tune this model file, or "shipped".')
    ] = None,
    preset_name: HeadPresetOption = "whole-head",
    size: Annotated[NetworkSize, typer.Option("--size", description="The width of the layers.")] = NetworkSize.SMALL,
    smoothness_weight: Annotated[
        float | None,
        typer.Option("--lambda", description="The weight of the smoothness penalty: 2 for mr-to-ct, 0.1 for mr-to-mr."),
    ] = None,
    learning_rate: Annotated[float, typer.Option("--rate", description="The learning rate.")] = 1e-4,
    use_cosine_decay: Annotated[
        bool, typer.Option("--decay/--no-decay", description="Apply cosine decay to the learning rate.")
    ] = False,
    batch_size: Annotated[int, typer.Option("--batch", description="The batch size.")] = 1,
    optimizer: Annotated[Optimizer, typer.Option("--optimiser", description="The optimizer.")] = Optimizer.ADAM,
    dropout_rate: Annotated[float, typer.Option("--dropout", description="The dropout rate.")] = 0.0,
    epoch_count: EpochCountOption = 20,
    augmentation_factor: AugmentationOption = 4,
    phantom_count: PhantomCountOption = 0,
    synthetic_field_count: Annotated[
        int, typer.Option("--known-fields", ge=0, description="Supervise with this many synthetic fields per pair.")
    ] = 0,
    seed: Annotated[int, typer.Option("--seed", description="The random seed of the training.")] = 0,
    config_path: OptionalConfigOption = None,
) -> None:
    """Train a network. Repeat the same command to resume an interrupted run."""
    from daemon.tools.training.dataset import DatasetConfig
    from daemon.tools.training.model_training import train_model
    from pipeline.learning.model_file import get_shipped_model_path, load_model
    from pipeline.learning.settings import PRESETS, TrainingConfig

    if smoothness_weight is None:
        smoothness_weight = _MR_TO_CT_SMOOTHNESS_WEIGHT if task is Task.MR_TO_CT else _DEFAULT_SMOOTHNESS_WEIGHT
    with _exit_on_error(), stderr.status("starting") as status:
        if initial_model_source:
            is_shipped = initial_model_source == _SHIPPED_MODEL_KEYWORD
            initial_model = load_model(get_shipped_model_path(task) if is_shipped else Path(initial_model_source), task)
            preprocessing = initial_model.card.preprocessing
            size = initial_model.card.size
        else:
            initial_model = None
            preprocessing = PRESETS[Preset.ULTRASOUND if task is Task.LIVER_ULTRASOUND else Preset(preset_name)]
        training_config = TrainingConfig(
            size=size,
            batch_size=batch_size,
            smoothness_weight=smoothness_weight,
            learning_rate=learning_rate,
            optimizer=optimizer,
            dropout_rate=dropout_rate,
            epoch_count=epoch_count,
            use_cosine_decay=use_cosine_decay,
            seed=seed,
        )
        dataset_config = DatasetConfig.model_validate(
            {
                "task": task,
                "preprocessing": preprocessing,
                "augmentation_factor": augmentation_factor,
                "synthetic_field_count": synthetic_field_count,
                "phantom_count": phantom_count,
            }
        )
        model = train_model(
            directories or [],
            output_path.absolute(),
            dataset_config,
            training_config,
            initial_model=initial_model,
            node_config=load_config_or_exit(config_path) if config_path else None,
            print_message=print_message,
            report_progress=status.update,
        )
    losses = model.card.records[-1].validation_losses
    print_message(
        f"wrote {model.name} to {output_path}; "
        f"validation loss {losses[0]:.4f} after the first epoch, {min(losses):.4f} after the best"
    )


@commands.command("sweep")
def sweep_parameters(
    output_directory: Annotated[
        Path, typer.Option("--out", file_okay=False, description="The directory for sweep.csv and sweep.png.")
    ],
    directories: DirectoriesArgument = None,
    sizes: Annotated[str, typer.Option("--size", description="Network sizes.")] = "small,medium,large",
    batch_sizes: Annotated[str, typer.Option("--batch", description="Batch sizes.")] = "1,4",
    smoothness_weights: Annotated[
        str, typer.Option("--lambda", description="Weights of the smoothness penalty.")
    ] = "0.01,0.05,0.1,1,2",
    learning_rates: Annotated[str, typer.Option("--rate", description="Learning rates.")] = "1e-3,1e-4,1e-5",
    fold_count: Annotated[int, typer.Option("--folds", ge=2, description="Folds of the cross-validation.")] = 5,
    task: TaskOption = Task.MR_TO_CT,
    preset_name: HeadPresetOption = "whole-head",
    epoch_count: EpochCountOption = 20,
    augmentation_factor: AugmentationOption = 4,
    phantom_count: PhantomCountOption = 0,
    cost_names: Annotated[
        str, typer.Option("--cost", description="Cost functions, for liver-ultrasound.")
    ] = "lts-cd,tacd,cacd",
    trial_count: Annotated[
        int, typer.Option("--trials", ge=0, le=10_000, description="Random settings of each cost function.")
    ] = 100,
    config_path: OptionalConfigOption = None,
) -> None:
    """Cross-validate every combination of comma-separated settings. Repeat the command to resume.

    For liver-ultrasound, evaluate random settings of the cost function; each directory is a case with a landmarks.csv.
    """
    from daemon.tools.training.cost_search import search_cost_parameters
    from daemon.tools.training.dataset import DatasetConfig
    from daemon.tools.training.sweep import METRIC_COLUMNS, PARAMETER_COLUMNS, run_sweep
    from pipeline.learning.settings import PRESETS, TrainingConfig

    with _exit_on_error():
        node_config = load_config_or_exit(config_path) if config_path else None
        if task is Task.LIVER_ULTRASOUND:
            rows = search_cost_parameters(
                directories or [],
                output_directory.absolute(),
                phantom_count=phantom_count,
                cost_names=_split_list(cost_names),
                trial_count=trial_count,
                node_config=node_config,
                print_message=print_message,
            )
            _print_best_cost_rows(rows)
            return

        values_by_field = {
            "size": _split_list(sizes),
            "batch_size": _split_list(batch_sizes),
            "smoothness_weight": _split_list(smoothness_weights),
            "learning_rate": _split_list(learning_rates),
        }
        training_configs = [
            TrainingConfig.model_validate(dict(zip(values_by_field, values), epoch_count=epoch_count))
            for values in product(*values_by_field.values())
        ]
        dataset_config = DatasetConfig.model_validate(
            {
                "task": task,
                "preprocessing": PRESETS[Preset(preset_name)],
                "augmentation_factor": augmentation_factor,
                "phantom_count": phantom_count,
            }
        )
        rows = run_sweep(
            directories or [],
            output_directory.absolute(),
            dataset_config,
            training_configs,
            fold_count=fold_count,
            node_config=node_config,
            print_message=print_message,
        )
        print_table(rows, *PARAMETER_COLUMNS, *METRIC_COLUMNS)
