"""Logging, files, time and errors of the process, for all layers of the daemon."""
