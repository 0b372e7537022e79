"""The error raised when two images cannot be registered."""

from pipeline.core.errors import InvalidInputError


class NoOverlapError(InvalidInputError):
    """The images have too little in common to be compared."""

    def __init__(self, reason: str = "the overlap of the fixed and the moving image is too small to register") -> None:
        super().__init__(reason)
