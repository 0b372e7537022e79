"""The best moving series within the time window of each fixed series."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from daemon.domain.series import SeriesRecord
from daemon.matching.selection import select_best_moving
from daemon.matching.series_index import SeriesIndex

# A case lists at most this many tied series. A user can still pair any of the others.
MAX_TIED_SERIES = 16
type _GroupKey = tuple[int | None, str]  # ordinal of the study date, and moving key


def get_study_day(series: SeriesRecord) -> int | None:
    """Return the ordinal of the study date, or None if the series has no valid date."""
    study_date = series.header.study_date
    return study_date.toordinal() if study_date else None


class MovingCandidates:
    """Ranks the series of each day and moving key once, rather than once for every fixed series."""

    def __init__(self, accepted_series: Sequence[SeriesRecord], index: SeriesIndex, max_days: float) -> None:
        self._index = index
        self._max_days = max_days
        self._groups: dict[_GroupKey, list[SeriesRecord]] = defaultdict(list)
        for series in accepted_series:
            self._groups[get_study_day(series), series.moving_key].append(series)
        self._best_by_group = {
            key: select_best_moving(group, index)[:MAX_TIED_SERIES] for key, group in self._groups.items()
        }
        self._undated_keys = [(day, moving_key) for day, moving_key in self._groups if day is None]
        self._dated_keys = sorted((day, moving_key) for day, moving_key in self._groups if day is not None)

    def _get_keys_in_window(self, fixed: SeriesRecord) -> list[_GroupKey]:
        day = get_study_day(fixed)
        if day is None:
            return list(self._groups)
        start = bisect_left(self._dated_keys, day - self._max_days, key=lambda key: key[0])
        stop = bisect_right(self._dated_keys, day + self._max_days, key=lambda key: key[0])
        return [*self._undated_keys, *self._dated_keys[start:stop]]

    def iter_best_series(self, fixed: SeriesRecord) -> Iterator[list[SeriesRecord]]:
        """Yield, for each moving key, the tied best series in the time window of `fixed`."""
        series_by_moving_key: dict[str, list[SeriesRecord]] = defaultdict(list)
        for day, moving_key in self._get_keys_in_window(fixed):
            best = self._best_by_group[day, moving_key]
            if fixed in best:  # an MR to MR route can accept a series in both roles
                other_series = [series for series in self._groups[day, moving_key] if series is not fixed]
                best = select_best_moving(other_series, self._index)
            series_by_moving_key[moving_key] += best
        for _, series_list in sorted(series_by_moving_key.items()):
            if series_list:
                tied_series = select_best_moving(series_list, self._index)
                yield sorted(tied_series, key=lambda series: series.uid)[:MAX_TIED_SERIES]
