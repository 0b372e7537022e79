"""Errors that several layers of the node share."""


class DependencyError(Exception):
    """Something outside the process is unavailable, such as the disk, the database file or the webhook.

    A restart would not help. The message names the cause and holds no patient data.
    """


class ServiceError(Exception):
    """A part of the node has failed, and a restart may help. The message holds no patient data."""
