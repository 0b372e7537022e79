"""Whether the inputs of a candidate are complete."""

from collections.abc import Sequence

from daemon.config.routes import Role
from daemon.domain.candidate import CaseCandidate
from daemon.domain.series import Instance, SeriesRecord
from daemon.matching.selection import matches_pattern

_MODALITY_NAMES = {"MR": "an MR", "US": "an ultrasound"}


def _get_missing_series_reason(candidate: CaseCandidate) -> str:
    moving_input = candidate.route.inputs.moving
    description = _MODALITY_NAMES[moving_input.modality]
    if moving_input.weighting:
        description += f" ({' or '.join(moving_input.weighting)})"
    return f"waiting for {description} within {moving_input.max_interval.days} days of {candidate.fixed.label}"


def _get_missing_references_reason(series: SeriesRecord, structure_sets: Sequence[Instance]) -> str | None:
    referenced_uids = {
        sop_instance_uid
        for structure_set in structure_sets
        for sop_instance_uid in structure_set.header.referenced_instances.get(series.uid, ())
    }
    missing_uids = referenced_uids - {instance.header.sop_instance_uid for instance in series.instances}
    if not missing_uids:
        return None
    return (
        f"{series.label} lacks {len(missing_uids)} of the {len(referenced_uids)} images "
        "that its structure set references"
    )


def _is_listed_exactly(series: SeriesRecord, structure_sets: Sequence[Instance]) -> bool:
    """Return whether a structure set references exactly the stored images, so that the sender's series had no more."""
    stored_uids = {instance.header.sop_instance_uid for instance in series.instances}
    return any(stored_uids == set(item.header.referenced_instances.get(series.uid, ())) for item in structure_sets)


def find_incomplete_series(candidate: CaseCandidate) -> dict[SeriesRecord, str]:
    """Return the evidence that images are missing, for each input that has any."""
    reasons = {}
    for role in Role:
        series = candidate.get_series(role)
        if series is None:
            continue
        structure_sets = candidate.attachments[role]
        if reason := _get_missing_references_reason(series, structure_sets):
            reasons[series] = reason
        elif series.incomplete_reason and (
            series.stack is None or series.has_refused_images or not _is_listed_exactly(series, structure_sets)
        ):
            reasons[series] = f"{series.label} is incomplete: {series.incomplete_reason}"
    return reasons


def _has_matching_roi(structure_sets: Sequence[Instance], roi_pattern: str) -> bool:
    return any(matches_pattern(roi_pattern, name) for instance in structure_sets for name in instance.header.roi_names)


def get_missing_input_reason(candidate: CaseCandidate) -> str | None:
    """Return which series or required ROI `candidate` is waiting for, or None."""
    route = candidate.route
    for role in Role:
        series = candidate.get_series(role)
        if series is None:
            return _get_missing_series_reason(candidate)
        if role in route.contoured_roles and not _has_matching_roi(candidate.attachments[role], route.roi_pattern):
            return f'waiting for a structure set on {series.label} with an ROI matching "{route.roi_pattern}"'
    return None
