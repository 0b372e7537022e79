"""The layer sizes of both architectures, so that a model file can be validated without importing TensorFlow."""

from collections.abc import Iterator
from typing import NamedTuple

from pipeline.learning.enums import InputType, NetworkSize
from pipeline.learning.settings import PreprocessingConfig

type WeightShape = tuple[int, ...]


class FilterCounts(NamedTuple):
    """The number of filters in each convolution of the registration U-Net."""

    encoder: tuple[int, ...]
    decoder: tuple[int, ...]


REGISTRATION_FILTER_COUNTS = {
    NetworkSize.SMALL: FilterCounts(encoder=(8, 16, 16, 16), decoder=(16, 16, 16, 16, 16, 8, 8)),
    NetworkSize.MEDIUM: FilterCounts(encoder=(16, 32, 32, 32), decoder=(32, 32, 32, 32, 32, 16, 16)),
    NetworkSize.LARGE: FilterCounts(encoder=(24, 48, 48, 48), decoder=(48, 48, 48, 48, 48, 24, 24)),
}
# The number of filters at each of the five levels of the segmentation U-Net.
SEGMENTATION_FILTER_COUNTS: dict[NetworkSize, tuple[int, ...]] = {
    NetworkSize.SMALL: (8, 16, 24, 32, 32),
    NetworkSize.MEDIUM: (12, 24, 48, 64, 64),
    NetworkSize.LARGE: (16, 32, 64, 96, 96),
}
# The downsampling factors from each of those levels to the next.
SEGMENTATION_POOL_SIZES = ((1, 2, 2), (2, 2, 2), (1, 2, 2), (2, 2, 2))
SEGMENTATION_LABEL_COUNT = 3
DISPLACEMENT_COMPONENT_COUNT = 3

# Gamma, beta, moving mean and moving variance.
_BATCH_NORMALIZATION_WEIGHT_COUNT = 4


def get_block_kernel_sizes(level: int) -> list[tuple[int, int, int]]:
    """Return the kernel sizes of the two convolutions at one level of the segmentation U-Net."""
    return [(1, 3, 3), (3, 3, 3) if level > 0 else (1, 3, 3)]


def _iter_convolution_shapes(
    kernel_size: tuple[int, int, int], channel_count: int, filter_count: int
) -> Iterator[WeightShape]:
    yield (*kernel_size, channel_count, filter_count)
    yield (filter_count,)


def _iter_block_shapes(level: int, channel_count: int, filter_count: int) -> Iterator[WeightShape]:
    first_kernel_size, second_kernel_size = get_block_kernel_sizes(level)
    yield from _iter_convolution_shapes(first_kernel_size, channel_count, filter_count)
    yield from _iter_convolution_shapes(second_kernel_size, filter_count, filter_count)
    if level > 0:
        yield from [(filter_count,)] * _BATCH_NORMALIZATION_WEIGHT_COUNT


def _iter_segmentation_shapes(size: NetworkSize, preprocessing: PreprocessingConfig) -> Iterator[WeightShape]:
    filter_counts = SEGMENTATION_FILTER_COUNTS[size]
    channel_count = preprocessing.channel_count
    for level, filter_count in enumerate(filter_counts):
        yield from _iter_block_shapes(level, channel_count, filter_count)
        channel_count = filter_count
    for level in reversed(range(len(filter_counts) - 1)):
        yield from _iter_convolution_shapes((1, 1, 1), filter_counts[level + 1], filter_counts[level])
        yield from _iter_block_shapes(level, filter_counts[level], filter_counts[level])
    yield from _iter_convolution_shapes((1, 1, 1), filter_counts[0], SEGMENTATION_LABEL_COUNT)


def _iter_registration_shapes(size: NetworkSize, preprocessing: PreprocessingConfig) -> Iterator[WeightShape]:
    filter_counts = REGISTRATION_FILTER_COUNTS[size]
    channel_count = preprocessing.channel_count
    for filter_count in filter_counts.encoder:
        yield from _iter_convolution_shapes((3, 3, 3), channel_count, filter_count)
        channel_count = filter_count
    skip_channel_counts = list(filter_counts.encoder)
    for filter_count in filter_counts.decoder:
        yield from _iter_convolution_shapes((3, 3, 3), channel_count, filter_count)
        channel_count = filter_count
        if skip_channel_counts:
            channel_count += skip_channel_counts.pop()
    if preprocessing.input_type is InputType.GRADIENT_FEATURES:
        # The linear shortcut, which has no bias.
        yield (1, 1, 1, preprocessing.channel_count, DISPLACEMENT_COMPONENT_COUNT)
    yield from _iter_convolution_shapes((3, 3, 3), channel_count, DISPLACEMENT_COMPONENT_COUNT)


def get_weight_shapes(size: NetworkSize, preprocessing: PreprocessingConfig) -> list[WeightShape]:
    """Return the shapes of a network's weights, in the order of Keras's `get_weights`."""
    if preprocessing.is_segmentation:
        return list(_iter_segmentation_shapes(size, preprocessing))
    return list(_iter_registration_shapes(size, preprocessing))
