"""Inspection of directories, and injection of file system errors."""

import errno


def read_directory_tree(*directories):
    """Return the content of every file below `directories`, by path."""
    return {path: path.read_bytes() for directory in directories for path in directory.rglob("*") if path.is_file()}


def raise_io_error(*_, **__):
    """Raise EIO, in place of any function."""
    raise OSError(errno.EIO, "Input/output error")
