"""The exception for invalid input data, as opposed to a defect in the program."""


class InvalidInputError(ValueError):
    """The input data cannot be processed. The message names the cause and never identifies the patient."""
