"""The registration U-Net and the segmentation U-Net, in Keras."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers

from pipeline.learning.enums import InputType, NetworkSize
from pipeline.learning.layer_sizes import (
    DISPLACEMENT_COMPONENT_COUNT,
    REGISTRATION_FILTER_COUNTS,
    SEGMENTATION_FILTER_COUNTS,
    SEGMENTATION_LABEL_COUNT,
    SEGMENTATION_POOL_SIZES,
    get_block_kernel_sizes,
)
from pipeline.learning.model_file import Model
from pipeline.learning.settings import PreprocessingConfig

_LEAKY_RELU_SLOPE = 0.2
_SHORTCUT_GAIN = 10.0
# The initial field is nearly zero, so that training starts from the rigid alignment.
_FIELD_INITIALIZER_STDDEV = 1e-5
_BATCH_NORMALIZATION_MOMENTUM = 0.95
_INITIAL_LOGIT = -2


def _apply_dropout(features: KerasTensor, dropout_rate: float) -> KerasTensor:
    return layers.Dropout(dropout_rate)(features) if dropout_rate else features


def build_registration_unet(
    size: NetworkSize, preprocessing: PreprocessingConfig, dropout_rate: float = 0.0
) -> keras.Model:
    """Build the network that maps (batch, slices, rows, columns, channels) to a displacement for each voxel."""

    def apply_convolution(features: KerasTensor, filter_count: int) -> KerasTensor:
        features = layers.Conv3D(filter_count, 3, padding="same", kernel_initializer="he_normal")(features)
        features = layers.LeakyReLU(_LEAKY_RELU_SLOPE)(features)
        return _apply_dropout(features, dropout_rate)

    filter_counts = REGISTRATION_FILTER_COUNTS[size]
    inputs = keras.Input((*preprocessing.shape, preprocessing.channel_count))
    features = inputs
    skip_connections = []
    for filter_count in filter_counts.encoder:
        features = apply_convolution(features, filter_count)
        skip_connections.append(features)
        features = layers.MaxPool3D(2)(features)
    for filter_count in filter_counts.decoder:
        features = apply_convolution(features, filter_count)
        if skip_connections:
            features = layers.UpSampling3D(2)(features)
            features = layers.Concatenate()([features, skip_connections.pop()])

    initializer = keras.initializers.RandomNormal(0, _FIELD_INITIALIZER_STDDEV)
    field = layers.Conv3D(DISPLACEMENT_COMPONENT_COUNT, 3, padding="same", kernel_initializer=initializer)(features)
    if preprocessing.input_type is InputType.GRADIENT_FEATURES:
        # The target field is nearly linear in the gradient features, a mapping that eleven narrow layers learn slowly.
        shortcut = layers.Conv3D(DISPLACEMENT_COMPONENT_COUNT, 1, use_bias=False, kernel_initializer="zeros")(inputs)
        field = field + _SHORTCUT_GAIN * shortcut
    return keras.Model(inputs, field)


def build_segmentation_unet(
    size: NetworkSize, preprocessing: PreprocessingConfig, dropout_rate: float = 0.0
) -> keras.Model:
    """Build the 3D/2D U-Net that maps (batch, slices, rows, columns, channels) to label probabilities.

    Every second convolution and pooling layer works within the slice, since the slice axis is the coarsest.
    """
    filter_counts = SEGMENTATION_FILTER_COUNTS[size]

    def apply_block(features: KerasTensor, level: int) -> KerasTensor:
        for kernel_size in get_block_kernel_sizes(level):
            convolution = layers.Conv3D(filter_counts[level], kernel_size, padding="same", activation="leaky_relu")
            features = convolution(features)
        if level > 0:
            features = layers.BatchNormalization(momentum=_BATCH_NORMALIZATION_MOMENTUM)(features)
        return _apply_dropout(features, dropout_rate)

    inputs = keras.Input((None, None, None, preprocessing.channel_count))
    features = apply_block(inputs, 0)
    skip_connections = []
    for level, pool_size in enumerate(SEGMENTATION_POOL_SIZES, 1):
        skip_connections.append(features)
        features = layers.MaxPool3D(pool_size)(features)
        features = apply_block(features, level)
    for level in reversed(range(len(skip_connections))):
        features = layers.Conv3D(filter_counts[level], 1)(features)
        features = layers.UpSampling3D(SEGMENTATION_POOL_SIZES[level])(features)
        features = apply_block(features + skip_connections[level], level)

    bias_initializer = keras.initializers.Constant(_INITIAL_LOGIT)
    output_layer = layers.Conv3D(SEGMENTATION_LABEL_COUNT, 1, activation="sigmoid", bias_initializer=bias_initializer)
    return keras.Model(inputs, output_layer(features))


def build_network(size: NetworkSize, preprocessing: PreprocessingConfig, dropout_rate: float = 0.0) -> keras.Model:
    """Build the architecture that takes the inputs of `preprocessing`, with random weights."""
    if preprocessing.is_segmentation:
        return build_segmentation_unet(size, preprocessing, dropout_rate)
    return build_registration_unet(size, preprocessing, dropout_rate)


def load_network(model: Model) -> keras.Model:
    """Build the architecture of `model` and assign its trained weights."""
    network = build_network(model.card.size, model.card.preprocessing)
    network.set_weights(model.weights)
    return network


def compile_network(network: keras.Model) -> Callable[[np.ndarray], tf.Tensor]:
    """Wrap `network` in a graph function for batches of one, which is traced once for all volume sizes."""
    return tf.function(network, input_signature=[tf.TensorSpec((1, *network.input_shape[1:]))])
