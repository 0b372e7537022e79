"""The training loop, which writes a checkpoint after every epoch and resumes from it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path

import keras
import numpy as np

from pipeline.core.errors import InvalidInputError
from pipeline.learning.architectures import build_network
from pipeline.learning.augmentation import sample_random_patch
from pipeline.learning.enums import Optimizer
from pipeline.learning.examples import Example, load_example
from pipeline.learning.losses import Tensor, compute_dice_loss, compute_supervised_loss, compute_unsupervised_loss
from pipeline.learning.settings import PreprocessingConfig, TrainingConfig

_OPTIMIZER_TYPES = {
    Optimizer.ADAM: keras.optimizers.Adam,
    Optimizer.RMSPROP: keras.optimizers.RMSprop,
    Optimizer.ADAGRAD: keras.optimizers.Adagrad,
}
_FINAL_LEARNING_RATE_FRACTION = 0.02
# Every epoch is validated on the same patches, so that the losses are comparable.
_VALIDATION_SEED = 0


def _create_optimizer(config: TrainingConfig, steps_per_epoch: int) -> keras.optimizers.Optimizer:
    optimizer_type = _OPTIMIZER_TYPES[config.optimizer]
    if not config.use_cosine_decay:
        return optimizer_type(config.learning_rate)
    schedule = keras.optimizers.schedules.CosineDecay(
        config.learning_rate, decay_steps=steps_per_epoch * config.epoch_count, alpha=_FINAL_LEARNING_RATE_FRACTION
    )
    return optimizer_type(schedule)


class Trainer:
    """Trains one network on example files, and keeps the weights of the epoch with the lowest validation loss.

    The files hold labeled volumes (.npy) for a segmentation network, and otherwise saved examples (.npz).
    """

    def __init__(
        self,
        config: TrainingConfig,
        preprocessing: PreprocessingConfig,
        training_paths: Sequence[Path],
        validation_paths: Sequence[Path],
        *,
        is_supervised: bool,
        initial_weights: Sequence[np.ndarray] | None = None,
    ) -> None:
        self._config = config
        self._preprocessing = preprocessing
        self._training_paths = training_paths
        self._validation_paths = validation_paths
        self._is_supervised = is_supervised
        self._batch_size = min(config.batch_size, len(training_paths))
        self._steps_per_epoch = len(training_paths) // self._batch_size

        keras.utils.set_random_seed(config.seed)
        self._network = build_network(config.size, preprocessing, config.dropout_rate)
        if initial_weights is not None:
            self._network.set_weights(initial_weights)
        optimizer = _create_optimizer(config, self._steps_per_epoch)
        optimizer.build(self._network.trainable_variables)
        # On a CPU, XLA's 3D convolutions are many times slower than TensorFlow's standard kernels.
        self._network.compile(optimizer, self._compute_loss, jit_compile=False)
        self._state_variables = [*self._network.weights, *optimizer.variables]

        self.training_losses: list[float] = []
        self.validation_losses: list[float] = []
        self.best_weights: list[np.ndarray] = self._network.get_weights()

    def run_epochs(self, checkpoint_path: Path, report_progress: Callable[[str], None] = lambda _: None) -> None:
        """Run the epochs that the checkpoint, if there is one, does not contain yet.

        Raises `InvalidInputError` if the training diverges.
        """
        with suppress(FileNotFoundError):
            self._restore_checkpoint(checkpoint_path)
        for epoch in range(len(self.training_losses), self._config.epoch_count):
            training_loss = self._train_epoch(epoch, report_progress)
            validation_loss = self._compute_validation_loss()
            if not np.isfinite(training_loss + validation_loss):
                raise InvalidInputError(
                    f"the training diverged in epoch {epoch + 1}; "
                    f"use a learning rate below {self._config.learning_rate:g}"
                )
            if validation_loss < min(self.validation_losses, default=np.inf):
                self.best_weights = self._network.get_weights()
            self.training_losses.append(training_loss)
            self.validation_losses.append(validation_loss)
            self._save_checkpoint(checkpoint_path)

    def _compute_loss(self, target: Tensor, output: Tensor) -> Tensor:
        if self._preprocessing.is_segmentation:
            return compute_dice_loss(output, target)
        compute_loss = compute_supervised_loss if self._is_supervised else compute_unsupervised_loss
        return compute_loss(output, target, self._preprocessing.spacing_mm, self._config.smoothness_weight)

    def _load_example(self, path: Path, rng: np.random.Generator) -> Example:
        if self._preprocessing.is_segmentation:
            return sample_random_patch(np.load(path, mmap_mode="c"), self._preprocessing, rng)
        return load_example(path)

    def _load_batch(self, paths: Sequence[Path], rng: np.random.Generator) -> Example:
        examples = [self._load_example(path, rng) for path in paths]
        inputs = np.stack([example.inputs for example in examples])
        targets = np.stack([example.target for example in examples])
        return Example(inputs.astype(np.float32, copy=False), targets.astype(np.float32, copy=False))

    def _train_epoch(self, epoch: int, report_progress: Callable[[str], None]) -> float:
        """Train on every complete batch in random order, and return the mean loss."""
        rng = np.random.default_rng([self._config.seed, epoch])
        order = rng.permutation(len(self._training_paths))
        batches = order[: self._steps_per_epoch * self._batch_size].reshape(self._steps_per_epoch, -1)
        heading = f"epoch {epoch + 1} of {self._config.epoch_count}"
        if self.validation_losses:
            heading += f", last validation loss {self.validation_losses[-1]:.4f}"
        mean_loss = 0.0
        for step, indices in enumerate(batches, 1):
            batch = self._load_batch([self._training_paths[index] for index in indices], rng)
            mean_loss += float(self._network.train_on_batch(batch.inputs, batch.target)) / len(batches)
            report_progress(f"{heading}: step {step} of {len(batches)}")
        return mean_loss

    def _compute_validation_loss(self) -> float:
        rng = np.random.default_rng(_VALIDATION_SEED)
        losses = []
        for paths in batched(self._validation_paths, self._batch_size, strict=False):
            batch = self._load_batch(paths, rng)
            losses.append(self._network.test_on_batch(batch.inputs, batch.target))
        return float(np.mean(losses))

    def _save_checkpoint(self, path: Path) -> None:
        state_values = [variable.numpy() for variable in self._state_variables]
        losses = np.column_stack([self.training_losses, self.validation_losses])
        partial_path = path.with_suffix(".partial.npz")
        np.savez(partial_path, *self.best_weights, *state_values, losses=losses)
        partial_path.replace(path)

    def _restore_checkpoint(self, path: Path) -> None:
        with np.load(path) as checkpoint:
            losses = checkpoint["losses"]
            arrays = [checkpoint[f"arr_{index}"] for index in range(len(checkpoint) - 1)]
        self.training_losses = losses[:, 0].tolist()
        self.validation_losses = losses[:, 1].tolist()
        weight_count = len(self.best_weights)
        self.best_weights = arrays[:weight_count]
        for variable, value in zip(self._state_variables, arrays[weight_count:], strict=True):
            variable.assign(value)
