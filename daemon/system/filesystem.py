"""File operations that are durable and that distinguish an absent file from an I/O error."""

import os
import shutil
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

_SYNC_THREAD_COUNT = 8


def is_present(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, raise OSError if that cannot be determined."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    return True


def delete_directory(path: Path) -> None:
    """Delete a directory tree that may be absent. Raise OSError for any other failure."""
    with suppress(FileNotFoundError):
        shutil.rmtree(path)


def compute_checksum(content: bytes) -> str:
    """Return the size and CRC-32 of `content`, which detect accidental damage."""
    return f"{len(content)}:{zlib.crc32(content):08x}"


def sync_path(path: Path) -> None:
    """Flush the content of a file, or the entries of a directory, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_and_checksum(path: Path) -> str:
    checksum = compute_checksum(path.read_bytes()) if path.suffix == ".dcm" else ""
    sync_path(path)
    return checksum


def sync_results(paths: Sequence[Path]) -> dict[Path, str]:
    """Sync `paths` concurrently, so that the file system can join their commits. Return the DICOM files' checksums."""
    with ThreadPoolExecutor(_SYNC_THREAD_COUNT) as executor:
        return dict(zip(paths, executor.map(_sync_and_checksum, paths)))
