"""The closed sets that describe a network. Their values are stored in model cards and used on the command line."""

from enum import StrEnum


class Task(StrEnum):
    """What a network is trained to do."""

    MR_TO_CT = "mr-to-ct"
    MR_TO_MR = "mr-to-mr"
    LIVER_ULTRASOUND = "liver-ultrasound"


class NetworkSize(StrEnum):
    """The width of a network's layers."""

    SMALL = "small"
    MEDIUM = "medium"
    LARGE = "large"


class Optimizer(StrEnum):
    """The gradient descent algorithm of a training run."""

    ADAM = "adam"
    RMSPROP = "rmsprop"
    ADAGRAD = "adagrad"


class Preset(StrEnum):
    """The name of a predefined preprocessing configuration."""

    WHOLE_HEAD = "whole-head"
    WHOLE_HEAD_FINE = "whole-head-fine"
    THESIS = "thesis"
    ULTRASOUND = "ultrasound"


class GridCenter(StrEnum):
    """The reference that positions a network's input grid."""

    BRAIN = "brain"
    EYES = "eyes"
    PROBE = "probe"


class InputType(StrEnum):
    """The contents of a network's input channels."""

    GRADIENT_FEATURES = "evidence"
    INTENSITIES = "intensities"
    B_MODE = "echoes"
