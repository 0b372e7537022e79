"""Errors about the stored state of a node. Their messages are meant for the user."""


class NodeStateError(Exception):
    """The stored state of the node does not allow a request."""


class DatabaseOpenError(NodeStateError):
    """The data directory or its database cannot be opened."""


class CaseNotFoundError(NodeStateError):
    """No case has the requested ID."""


class InvalidActionError(NodeStateError):
    """An action does not apply to its case, series, patient or user. Nothing was changed."""
