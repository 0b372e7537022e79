"""Finding the DICOM series in directories, grouped by patient as the node groups them."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydicom.filereader import read_partial
from pydicom.misc import is_dicom
from pydicom.tag import Tag

from daemon.domain.identity import get_patient_key
from daemon.domain.series import Instance, SeriesRecord
from daemon.system.hashing import compute_fingerprint
from dicom_io.readers.elements import get_string
from dicom_io.readers.files import (
    MAX_INFLATED_BYTES,
    has_same_content,
    measure_inflated_size,
    read_header,
    read_tags,
    translate_parse_errors,
)
from pipeline.core.errors import InvalidInputError

_SERIES_INSTANCE_UID_TAG = Tag("SeriesInstanceUID")
_DICOM_SUFFIX = ".dcm"
_NO_PREFIX_REASON = "the file is named like a DICOM file but has no DICM prefix; it may be empty or damaged"


@dataclass
class ScanResult:
    """The series by patient key, the reasons for unreadable paths and conflicting series, and the other files."""

    patients: dict[str, list[SeriesRecord]] = field(default_factory=dict)
    unreadable_files: dict[Path, str] = field(default_factory=dict)  # and directories
    conflicting_series: dict[str, str] = field(default_factory=dict)  # by UID
    dicom_files: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)


class _UnreadablePaths(NamedTuple):
    """The unreadable paths that may hold a missing instance."""

    by_series_uid: Mapping[str, list[Path]]
    by_directory: Mapping[Path, list[Path]]  # those whose series is unknown, by their absolute parent


def format_path(path: Path) -> str:
    """Return `path` as text that can be encoded, with a hexadecimal escape for each byte that is not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _iter_files(paths: Sequence[Path], unreadable_files: dict[Path, str]) -> Iterator[Path]:
    """Yield the files in sorted order. Symbolic links are followed, and each directory is visited once."""

    def record_error(error: OSError) -> None:
        unreadable_files[Path(error.filename)] = str(error.strerror)

    visited_directories: set[Path] = set()
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        for directory, subdirectory_names, file_names in os.walk(path, onerror=record_error, followlinks=True):
            resolved_directory = Path(directory).resolve()
            if resolved_directory in visited_directories:
                subdirectory_names.clear()
                continue
            visited_directories.add(resolved_directory)
            subdirectory_names.sort()
            yield from (Path(directory, name) for name in sorted(file_names))


def _is_instance_file(path: Path) -> bool:
    return path.name.upper() != "DICOMDIR" and stat.S_ISREG(path.stat().st_mode) and is_dicom(path)


def contains_instance_file(paths: Sequence[Path]) -> bool:
    """Return whether any readable file in or at `paths` has the DICM prefix."""
    for path in _iter_files(paths, {}):
        with suppress(OSError):
            if _is_instance_file(path):
                return True
    return False


def _iter_instances(paths: Sequence[Path], result: ScanResult) -> Iterator[tuple[Path, Instance]]:
    """Yield each DICOM file, by its path as given, with its instance."""
    for path in _iter_files(paths, result.unreadable_files):
        try:
            if not _is_instance_file(path):
                result.other_files.append(path)
                continue
            header = read_header(path)
        except OSError as error:
            is_dangling = isinstance(error, FileNotFoundError) and path.is_symlink()
            reason = "the target of the symbolic link does not exist" if is_dangling else error.strerror
            result.unreadable_files[path] = reason or str(error)
        except InvalidInputError as error:
            result.unreadable_files[path] = str(error)
        else:
            result.dicom_files.append(path)
            yield path, Instance(header, path.absolute(), compute_fingerprint([header.sop_instance_uid]))


def _get_name_pattern(path: Path) -> tuple[Path, str]:
    return path.parent, re.sub(r"\d+", "0", path.name)


def _report_files_without_prefix(result: ScanResult) -> None:
    """Report each other file that has the DICOM suffix, or differs only in its numbers from a DICOM file beside it."""
    dicom_patterns = {_get_name_pattern(path) for path in result.dicom_files}
    for path in result.other_files:
        has_dicom_suffix = path.suffix.lower() == _DICOM_SUFFIX and not path.name.startswith(".")
        if has_dicom_suffix or _get_name_pattern(path) in dicom_patterns:
            result.unreadable_files[path] = _NO_PREFIX_REASON
    result.other_files = [path for path in result.other_files if path not in result.unreadable_files]


def _read_leading_uids(path: Path) -> tuple[str, str]:
    """Read the SeriesInstanceUID and SOPInstanceUID of a damaged file. Both are empty unless they are intact."""
    with suppress(OSError, InvalidInputError), translate_parse_errors():
        if not _is_instance_file(path):
            return "", ""
        with path.open("rb") as file:
            measure_inflated_size(file, MAX_INFLATED_BYTES)
            dataset = read_partial(file, stop_when=lambda tag, *_: tag > _SERIES_INSTANCE_UID_TAG)
            if file.read(1):  # otherwise the file may end within the UID
                return get_string(dataset, "SeriesInstanceUID"), get_string(dataset, "SOPInstanceUID")
    return "", ""


def _group_unreadable_paths(paths: Sequence[Path], readable_instance_uids: set[str]) -> _UnreadablePaths:
    groups = _UnreadablePaths(by_series_uid=defaultdict(list), by_directory=defaultdict(list))
    for path in paths:
        series_instance_uid, sop_instance_uid = _read_leading_uids(path)
        if sop_instance_uid in readable_instance_uids:  # a damaged duplicate
            continue
        if series_instance_uid:
            groups.by_series_uid[series_instance_uid].append(path)
        else:
            groups.by_directory[path.absolute().parent].append(path)
    return groups


def _get_transfer_problem(instances: Sequence[Instance], unreadable: _UnreadablePaths) -> str | None:
    """Name the unreadable paths that belong to an image series, or that lie among its files and may do so."""
    header = instances[0].header
    if not header.frames or header.is_enhanced_us_volume:
        return None
    paths = list(unreadable.by_series_uid.get(header.series_instance_uid, ()))
    directories = {instance.path.parent for instance in instances}
    directories.add(Path(os.path.commonpath(directories)))
    for directory in sorted(directories):
        paths += unreadable.by_directory.get(directory, ())
    if not paths:
        return None
    other_paths = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return f"{format_path(paths[0])}{other_paths} cannot be read and may hold some of its images"


def scan_directories(paths: Sequence[Path]) -> ScanResult:
    """Read the headers of all files in or at `paths`. Duplicates are ignored.

    A series that an unreadable file or directory may belong to gets a `transfer_problem`.
    """
    result = ScanResult()
    instances_by_series: dict[str, dict[str, Instance]] = defaultdict(dict)
    for path, instance in _iter_instances(paths, result):
        header = instance.header
        first_copy = instances_by_series[header.scan_uid].setdefault(header.sop_instance_uid, instance)
        if first_copy is not instance and not has_same_content(first_copy.path, path):
            both_paths = f"{format_path(first_copy.path)} and {format_path(path)}"
            reason = f"{both_paths} have the same SOPInstanceUID but different content"
            result.conflicting_series[header.scan_uid] = reason
    _report_files_without_prefix(result)
    instance_uids = {uid for instances_by_uid in instances_by_series.values() for uid in instances_by_uid}
    unreadable = _group_unreadable_paths(list(result.unreadable_files), instance_uids)
    for instances_by_uid in instances_by_series.values():
        instances = tuple(instances_by_uid.values())
        transfer_problem = _get_transfer_problem(instances, unreadable)
        series = SeriesRecord(instances, read_tags(instances[0].path), transfer_problem=transfer_problem)
        result.patients.setdefault(get_patient_key(instances[0].header.patient), []).append(series)
    return result
