"""Lookups across one patient's series, built once so that matching takes linear time."""

from collections import defaultdict
from collections.abc import Sequence

from daemon.domain.series import Instance, SeriesRecord
from dicom_io.readers.headers import Header

_EMISSION_MODALITIES = ("PT", "NM")


def _is_attachment(header: Header) -> bool:
    is_structure_set = bool(header.roi_frame_of_reference_uids or header.referenced_instances)
    return (is_structure_set or header.is_plan_dose) and not header.is_self_generated


class SeriesIndex:
    """Finds the structure sets and doses of a series: oldest first, and without those that the node generated."""

    def __init__(self, patient_series: Sequence[SeriesRecord]) -> None:
        self.series_by_uid = {series.uid: series for series in patient_series}
        self.emission_study_uids = {
            series.header.study_instance_uid
            for series in patient_series
            if series.header.modality in _EMISSION_MODALITIES
        }
        # The sort is stable, so the order of arrival decides among attachments with equal dates.
        series_by_arrival = sorted(patient_series, key=lambda series: series.last_received)
        attachments = [
            instance for series in series_by_arrival for instance in series.instances if _is_attachment(instance.header)
        ]
        self._attachments = sorted(attachments, key=lambda instance: str(instance.header.acquired_at or ""))
        # Each maps a UID to indices into `_attachments`.
        self._sets_by_series: dict[str, list[int]] = defaultdict(list)
        self._sets_by_frame_of_reference: dict[str, list[int]] = defaultdict(list)  # those that reference no series
        self._doses_by_frame_of_reference: dict[str, list[int]] = defaultdict(list)
        for index, instance in enumerate(self._attachments):
            self._add_attachment(index, instance.header)

    def _add_attachment(self, index: int, header: Header) -> None:
        for series_uid in header.referenced_instances:
            self._sets_by_series[series_uid].append(index)
        if not header.referenced_instances:
            for frame_of_reference_uid in header.roi_frame_of_reference_uids:
                self._sets_by_frame_of_reference[frame_of_reference_uid].append(index)
        if header.is_plan_dose:
            self._doses_by_frame_of_reference[header.frame_of_reference_uid].append(index)

    def _find_referencing_sets(self, series: SeriesRecord) -> list[int]:
        header = series.header

        def is_drawn_on_series(structure_set: Header) -> bool:
            if header.is_enhanced_us_volume:  # other volumes share its SeriesInstanceUID
                return series.uid in structure_set.referenced_instances[header.series_instance_uid]
            return header.frame_of_reference_uid in structure_set.roi_frame_of_reference_uids

        indices = self._sets_by_series[header.series_instance_uid]
        return [index for index in indices if is_drawn_on_series(self._attachments[index].header)]

    def get_structure_sets(self, series: SeriesRecord) -> list[Instance]:
        """Return those that reference `series`, or reference no series and lie in its Frame of Reference."""
        indices = self._find_referencing_sets(series)
        if not series.header.is_enhanced_us_volume:
            indices += self._sets_by_frame_of_reference[series.header.frame_of_reference_uid]
        return [self._attachments[index] for index in sorted(indices)]

    def get_newest_dose(self, series: SeriesRecord) -> list[Instance]:
        """Return the newest plan dose in the Frame of Reference of `series`, or an empty list."""
        indices = self._doses_by_frame_of_reference[series.header.frame_of_reference_uid]
        return [self._attachments[index] for index in indices[-1:]]

    def is_contoured(self, series: SeriesRecord) -> bool:
        """Return whether a structure set references `series`. An ultrasound volume never counts as contoured."""
        return not series.header.is_enhanced_us_volume and bool(self._find_referencing_sets(series))
