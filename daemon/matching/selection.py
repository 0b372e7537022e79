"""Which series an input of a route accepts, and how accepted series are ranked."""

import re
from collections.abc import Callable, Collection, Sequence

from daemon.config.routes import ImageInput
from daemon.domain.series import SeriesRecord
from daemon.matching.series_index import SeriesIndex

# The attributes that the `exclude` pattern of an input, and the cone-beam pattern, are searched in.
_DESCRIPTIVE_KEYWORDS = ("SeriesDescription", "StudyDescription", "ProtocolName", "ManufacturerModelName")
_CONE_BEAM = re.compile(r"cbct|cone.?beam|mvct|on.?board|\bxvi\b|patient verification", re.IGNORECASE)
_SHARP_KERNEL = re.compile(r"bone|knochen|lung|edge|sharp|\b[A-Z][a-z]?[6-9]\d[a-z]?\b|\bY[A-F]\b|FC3\d", re.IGNORECASE)
# A series with this many instances ranks as a volume even while slices are missing.
_MIN_VOLUME_INSTANCES = 5


def matches_pattern(pattern: str, value: str) -> bool:
    """Search `value` for a regular expression of the config, ignoring case."""
    return bool(re.search(pattern, value, re.IGNORECASE))


def _get_non_planning_ct_reason(series: SeriesRecord, index: SeriesIndex) -> str | None:
    if any(_CONE_BEAM.search(series.tags.get(keyword, "")) for keyword in _DESCRIPTIVE_KEYWORDS):
        return "the series is a cone-beam CT"
    if series.header.study_instance_uid in index.emission_study_uids and not index.is_contoured(series):
        return "the series belongs to a PET or SPECT study, and no structure set references it"
    return None


def _get_pattern_mismatch_reason(series: SeriesRecord, image_input: ImageInput) -> str | None:
    body_part = series.tags.get("BodyPartExamined")
    if image_input.body_part and body_part and not matches_pattern(image_input.body_part, body_part):
        return f'BodyPartExamined does not match body_part "{image_input.body_part}"'
    if image_input.description and not matches_pattern(image_input.description, series.header.series_description):
        return f'SeriesDescription does not match description "{image_input.description}"'
    for keyword in _DESCRIPTIVE_KEYWORDS:
        if image_input.exclude and matches_pattern(image_input.exclude, series.tags.get(keyword, "")):
            return f'{keyword} matches exclude "{image_input.exclude}"'
    for keyword, pattern in image_input.tags.items():
        if not matches_pattern(pattern, series.tags.get(keyword, "")):
            return f'{keyword} does not match "{pattern}"'
    return None


def get_rejection_reason(series: SeriesRecord, image_input: ImageInput, index: SeriesIndex) -> str | None:
    """Return why `image_input` does not accept `series`, or None if it does."""
    if series.header.modality != image_input.modality:
        return f"the modality is not {image_input.modality}"
    if series.rejection_reason:
        return series.rejection_reason
    if image_input.senders and series.senders is not None and series.senders.isdisjoint(image_input.senders):
        actual_senders = ", ".join(sorted(series.senders))
        return f"the series came from {actual_senders}, not from {' or '.join(image_input.senders)}"
    if image_input.weighting and series.weighting not in image_input.weighting:
        return f"the weighting is {series.weighting}, not {' or '.join(image_input.weighting)}"
    if reason := _get_pattern_mismatch_reason(series, image_input):
        return reason
    return _get_non_planning_ct_reason(series, index) if image_input.modality == "CT" else None


def _select_best(
    series_list: Sequence[SeriesRecord], *criteria: Callable[[SeriesRecord], object]
) -> list[SeriesRecord]:
    """Return all series with the lexicographically highest values of `criteria`."""
    scores = [tuple(criterion(series) for criterion in criteria) for series in series_list]
    best_score = max(scores, default=None)
    return [series for series, score in zip(series_list, scores) if score == best_score]


def _is_volume(series: SeriesRecord) -> bool:
    return len(series.instances) >= _MIN_VOLUME_INSTANCES or series.stack is not None


def _is_original(series: SeriesRecord) -> bool:
    return series.tags.get("ImageType", "").startswith("ORIGINAL")


def _has_soft_kernel(series: SeriesRecord) -> bool:
    return not _SHARP_KERNEL.search(f"{series.tags.get('ConvolutionKernel', '')} {series.header.series_description}")


def _count_frames(series: SeriesRecord) -> int:
    return sum(len(instance.header.frames) for instance in series.instances)


def _get_study_time(series: SeriesRecord) -> tuple[str, str]:
    return str(series.header.study_date or ""), series.tags.get("StudyTime", "")


def select_best_fixed(
    series_list: Sequence[SeriesRecord], index: SeriesIndex, paired_uids: Collection[str]
) -> list[SeriesRecord]:
    """Return the best of the series in one Frame of Reference, or several if they are tied.

    `paired_uids` are the series that were the fixed input of an earlier pairing.
    """

    def was_paired(series: SeriesRecord) -> bool:
        return series.uid in paired_uids

    best = _select_best(series_list, index.is_contoured, was_paired, _is_volume, _is_original)
    # Reconstructions of one CT acquisition show the same anatomy at the same time, so any of them is a safe choice.
    acquisitions = {(series.tags.get("AcquisitionNumber"), series.tags.get("ContrastBolusAgent")) for series in best}
    if best[0].header.modality == "CT" and len(acquisitions) == 1 and not index.is_contoured(best[0]):
        return _select_best(best, _has_soft_kernel, _count_frames)
    return best


def select_best_moving(series_list: Sequence[SeriesRecord], index: SeriesIndex) -> list[SeriesRecord]:
    """Return the best of the series with one moving key: from the newest study, and preferably contoured."""
    newest = _select_best(series_list, _is_volume, _get_study_time)
    return _select_best(newest, index.is_contoured, _is_original)
