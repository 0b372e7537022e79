"""Self-adaptive differential evolution (SaDE) over rigid poses, for any cost function.

Several independent populations evolve together, so that the cost function is called once per generation.
`pipeline.registration.poses` defines a pose.
"""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from pipeline.core.kernels import serial_kernel
from pipeline.registration.poses import POSE_SIZE, QUATERNION_SIZE


class _Strategy(IntEnum):
    """The mutation strategies. All but the last are followed by binomial crossover."""

    RAND_1 = 0
    RAND_2 = 1
    RAND_TO_BEST_2 = 2
    CURRENT_TO_RAND_1 = 3


_STRATEGY_COUNT = len(_Strategy)
_DONOR_COUNT = 5
_CROSSOVER_RATE_SIGMA = 0.1
_SCALE_FACTOR_MEAN = 0.5
_SCALE_FACTOR_SIGMA = 0.3
# Added to each success rate, so that no strategy's probability falls to zero.
_SUCCESS_RATE_OFFSET = 0.01


@serial_kernel
def _select_donors(
    donors: np.ndarray, population: np.ndarray, target_index: int, best_index: int, rng: np.random.Generator
) -> None:
    """Fill `donors` with five distinct random poses other than the target, followed by the best pose."""
    indices = np.full(_DONOR_COUNT + 1, best_index)
    for donor in range(_DONOR_COUNT):
        is_duplicate = True
        while is_duplicate:
            indices[donor] = int(rng.random() * len(population))
            is_duplicate = indices[donor] == target_index
            for previous in range(donor):
                is_duplicate |= indices[previous] == indices[donor]
    for donor in range(_DONOR_COUNT + 1):
        # The quaternions q and -q are the same rotation: use the one in the target's hemisphere.
        dot_product = 0.0
        for component in range(QUATERNION_SIZE):
            dot_product += population[target_index, component] * population[indices[donor], component]
        for component in range(POSE_SIZE):
            value = population[indices[donor], component]
            donors[donor, component] = -value if component < QUATERNION_SIZE and dot_product < 0 else value


@serial_kernel
def _fill_trial(
    trial: np.ndarray,
    target: np.ndarray,
    donors: np.ndarray,
    strategy: int,
    crossover_rate: float,
    rng: np.random.Generator,
) -> None:
    """Fill `trial` with a mutation of `target`, after crossover, with a unit quaternion."""
    scale_factor = rng.normal(_SCALE_FACTOR_MEAN, _SCALE_FACTOR_SIGMA)
    blend_factor = rng.random()
    forced_component = int(rng.random() * POSE_SIZE)
    for component in range(POSE_SIZE):
        current = target[component]
        base = donors[0, component]
        first_difference = donors[1, component] - donors[2, component]
        second_difference = donors[3, component] - donors[4, component]
        if strategy == _Strategy.RAND_1:
            mutant = base + scale_factor * first_difference
        elif strategy == _Strategy.RAND_2:
            mutant = base + scale_factor * (first_difference + second_difference)
        elif strategy == _Strategy.RAND_TO_BEST_2:
            best = donors[_DONOR_COUNT, component]
            mutant = current + scale_factor * (best - current + first_difference + second_difference)
        else:
            mutant = current + blend_factor * (base - current) + scale_factor * first_difference
        is_forced = strategy == _Strategy.CURRENT_TO_RAND_1 or component == forced_component
        trial[component] = mutant if is_forced or rng.random() < crossover_rate else current
    norm = max(np.sqrt(trial[0] ** 2 + trial[1] ** 2 + trial[2] ** 2 + trial[3] ** 2), 1e-12)
    for component in range(QUATERNION_SIZE):
        trial[component] /= norm


@serial_kernel
def _create_trials(
    populations: np.ndarray,
    costs: np.ndarray,
    strategy_probabilities: np.ndarray,
    mean_crossover_rates: np.ndarray,
    strategies: np.ndarray,
    crossover_rates: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Create a trial for each pose, and record what produced it in `strategies` and `crossover_rates`."""
    trials = np.empty_like(populations)
    donors = np.empty((_DONOR_COUNT + 1, POSE_SIZE))
    thresholds = np.cumsum(strategy_probabilities)[:-1]
    for run in range(populations.shape[0]):
        best_index = np.argmin(costs[run])
        for member in range(populations.shape[1]):
            _select_donors(donors, populations[run], member, best_index, rng)
            strategy = np.searchsorted(thresholds, rng.random())
            crossover_rate = min(max(rng.normal(mean_crossover_rates[strategy], _CROSSOVER_RATE_SIGMA), 0.0), 1.0)
            _fill_trial(trials[run, member], populations[run, member], donors, strategy, crossover_rate, rng)
            strategies[run, member] = strategy
            crossover_rates[run, member] = crossover_rate
    return trials


@serial_kernel
def _adapt_strategies(
    strategy_probabilities: np.ndarray,
    mean_crossover_rates: np.ndarray,
    strategies: np.ndarray,
    crossover_rates: np.ndarray,
    successes: np.ndarray,
) -> None:
    """Update the first two arguments from the other three, which hold the history of trials."""
    successful_rates = np.empty(len(crossover_rates))
    for strategy in range(_STRATEGY_COUNT):
        trial_count = 0
        success_count = 0
        for n in range(len(crossover_rates)):
            # Branch-free: the rate is overwritten by the next one unless this trial counts as a success.
            successful_rates[success_count] = crossover_rates[n]
            trial_count += strategies[n] == strategy
            success_count += (strategies[n] == strategy) & successes[n]
        strategy_probabilities[strategy] = success_count / max(trial_count, 1) + _SUCCESS_RATE_OFFSET
        if success_count:
            mean_crossover_rates[strategy] = np.median(successful_rates[:success_count])
    strategy_probabilities /= strategy_probabilities.sum()


def run_differential_evolution(
    cost_function: Callable[[np.ndarray], np.ndarray],
    populations: np.ndarray,
    generation_count: int,
    *,
    learning_period: int = 20,
    crossover_rate: float = 0.5,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Evolve the (runs, size, 7) `populations`, and return each run's best pose and its cost, by ascending cost.

    `cost_function` maps (n, 7) poses to n costs. The probability and the mean crossover rate of each strategy,
    initially `crossover_rate`, adapt to the successes of the last `learning_period` generations.
    """
    run_count, population_size, _ = populations.shape
    if population_size <= _DONOR_COUNT:
        raise ValueError(f"the population size is {population_size}, and must be at least {_DONOR_COUNT + 1}")

    def compute_costs(poses: np.ndarray) -> np.ndarray:
        return cost_function(poses.reshape(-1, POSE_SIZE)).reshape(run_count, population_size)

    rng = np.random.default_rng(seed)
    poses = populations.astype(float)
    costs = compute_costs(poses).astype(float)
    probabilities = np.full(_STRATEGY_COUNT, 1 / _STRATEGY_COUNT)
    mean_rates = np.full(_STRATEGY_COUNT, crossover_rate)
    # Ring buffers over the last `learning_period` generations.
    history_shape = (learning_period, run_count, population_size)
    strategies = np.empty(history_shape, int)
    rates = np.empty(history_shape, float)
    successes = np.empty(history_shape, bool)

    for generation in range(generation_count):
        row = generation % learning_period
        trials = _create_trials(poses, costs, probabilities, mean_rates, strategies[row], rates[row], rng)
        trial_costs = compute_costs(trials)
        is_improved = trial_costs < costs
        successes[row] = is_improved
        poses[is_improved] = trials[is_improved]
        costs[is_improved] = trial_costs[is_improved]
        if generation + 1 >= learning_period:
            _adapt_strategies(probabilities, mean_rates, strategies.ravel(), rates.ravel(), successes.ravel())

    best_costs = costs.min(1)
    order = np.argsort(best_costs, kind="stable")
    return poses[order, costs.argmin(1)[order]], best_costs[order]
