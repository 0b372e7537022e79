"""Matching of one patient's series to one route."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

from daemon.config.routes import Role, Route
from daemon.domain.candidate import CaseCandidate, Pairing, SeriesPair
from daemon.domain.case_key import CaseKey
from daemon.domain.enums import CaseState
from daemon.domain.series import SeriesRecord, count_days_between
from daemon.matching.evaluation import add_attachments, assign_state
from daemon.matching.moving_candidates import MAX_TIED_SERIES, MovingCandidates, get_study_day
from daemon.matching.selection import get_rejection_reason, select_best_fixed
from daemon.matching.series_index import SeriesIndex


def _join_labels(series_list: Sequence[SeriesRecord]) -> str:
    return " and ".join(sorted(series.label for series in series_list))


class RouteMatcher:
    """Classifies the series for a route, pairs them, and gives each pair a state."""

    def __init__(
        self, route: Route, index: SeriesIndex, pairings: Sequence[Pairing], now: float, is_receiving: bool
    ) -> None:
        self.route = route
        self.accepted_series: dict[Role, list[SeriesRecord]] = {role: [] for role in Role}
        self.usable_uids: set[str] = set()
        self.selection_reasons: dict[str, str] = {}  # by series UID; complete after `find_candidates`
        self._index = index
        self._pairings = [pairing for pairing in pairings if pairing.route_name == route.name]
        self._now = now
        self._is_receiving = is_receiving
        self._confirmations = [pairing for pairing in self._pairings if pairing.is_identity_confirmed]
        self._pairings_by_moving_uid: dict[str, list[Pairing]] = defaultdict(list)
        for pairing in self._pairings:
            self._pairings_by_moving_uid[pairing.moving_uid].append(pairing)
        for series in index.series_by_uid.values():
            self._classify_series(series)

    def _is_attachable(self, series: SeriesRecord) -> bool:
        if series.is_structure_set:
            return True
        return self.route.uses_dose and any(instance.header.is_plan_dose for instance in series.instances)

    def _classify_series(self, series: SeriesRecord) -> None:
        """Record the roles that accept `series`, and the reason that applies if no candidate uses it."""
        is_accepted = False
        rejection_reasons = []
        for role in Role:
            image_input = self.route.inputs.get_image_input(role)
            rejection_reason = get_rejection_reason(series, image_input, self._index)
            if rejection_reason is None:
                self.accepted_series[role].append(series)
                is_accepted = True
            elif series.header.modality == image_input.modality:
                rejection_reasons.append(rejection_reason)
        is_attachable = self._is_attachable(series)
        if is_attachable or is_accepted:
            self.usable_uids.add(series.uid)
        if is_attachable and any(uid in self._index.series_by_uid for uid in series.header.referenced_instances):
            reason = "waiting until the referenced image series is paired"
        elif is_attachable:
            reason = "waiting for the referenced image series"
        elif is_accepted:
            reason = "accepted, but there is no series to pair it with, or another series is preferred"
        elif rejection_reasons:
            reason = f"not used: {rejection_reasons[0]}"
        else:
            reason = f"not used: {series.rejection_reason or 'the route has no input of this modality'}"
        self.selection_reasons[series.uid] = reason

    def _create_candidate(self, fixed_uid: str, moving_uid: str) -> CaseCandidate | None:
        fixed = self._index.series_by_uid.get(fixed_uid)
        moving = self._index.series_by_uid.get(moving_uid)
        return CaseCandidate(self.route, fixed, moving) if fixed and moving else None

    def _find_manual_candidates(self, automatic_candidates: Sequence[CaseCandidate]) -> dict[CaseKey, CaseCandidate]:
        """Return the newest manual pairing of each key, unless it is revoked or a later series outranks it."""
        newest_by_key = {
            candidate.key: (pairing, candidate)
            for pairing in self._pairings
            if pairing.is_manual and (candidate := self._create_candidate(pairing.fixed_uid, pairing.moving_uid))
        }
        automatic_by_key = {candidate.key: candidate for candidate in automatic_candidates}
        manual_candidates = {}
        for key, (pairing, candidate) in newest_by_key.items():
            best_series = automatic_by_key[key].image_series if key in automatic_by_key else []
            if not pairing.is_revoked and all(series.uid in pairing.known_instance_counts for series in best_series):
                manual_candidates[key] = replace(candidate, is_manual=True)
        return manual_candidates

    def _record_time_window_reasons(self, fixed_series: Sequence[SeriesRecord], max_days: float) -> None:
        """Record which moving series are more than `max_days` from every fixed series."""
        fixed_by_day = {get_study_day(series): series for series in fixed_series}
        if not fixed_by_day or None in fixed_by_day:
            return
        fixed_days = sorted(day for day in fixed_by_day if day is not None)
        for series in self.accepted_series[Role.MOVING]:
            day = get_study_day(series)
            if day is None:
                continue
            position = bisect_left(fixed_days, day)
            adjacent_days = fixed_days[max(position - 1, 0) : position + 1]
            interval_days, nearest_day = min((abs(fixed_day - day), fixed_day) for fixed_day in adjacent_days)
            if interval_days > max_days:
                self.selection_reasons[series.uid] = (
                    f"not used: the series is {interval_days} days from {fixed_by_day[nearest_day].label} "
                    f"(within: {max_days:g} days)"
                )

    def _select_fixed_series(self) -> list[list[SeriesRecord]]:
        """Return the tied best fixed series of each Frame of Reference."""
        paired_uids = {pairing.fixed_uid for pairing in self._pairings if not pairing.is_revoked}
        series_by_frame_of_reference: dict[str, list[SeriesRecord]] = defaultdict(list)
        for series in self.accepted_series[Role.FIXED]:
            series_by_frame_of_reference[series.header.frame_of_reference_uid].append(series)
        return [
            select_best_fixed(group, self._index, paired_uids)[:MAX_TIED_SERIES]
            for _, group in sorted(series_by_frame_of_reference.items())
        ]

    def _iter_automatic_candidates(self) -> Iterator[CaseCandidate]:
        fixed_groups = self._select_fixed_series()
        max_days = self.route.inputs.moving.max_interval / timedelta(days=1)
        self._record_time_window_reasons([group[0] for group in fixed_groups], max_days)
        moving_candidates = MovingCandidates(self.accepted_series[Role.MOVING], self._index, max_days)
        for fixed, *tied_fixed in fixed_groups:
            moving_groups = list(moving_candidates.iter_best_series(fixed))
            if not moving_groups:
                yield CaseCandidate(self.route, fixed, None)
            for moving, *tied_moving in moving_groups:
                yield CaseCandidate(self.route, fixed, moving, alternatives=(*tied_fixed, *tied_moving))

    def _evaluate_candidate(self, candidate: CaseCandidate) -> CaseCandidate:
        is_confirmed = any(pairing.confirms_identity(candidate) for pairing in self._confirmations)
        candidate = add_attachments(candidate, self._index, is_confirmed)
        return assign_state(candidate, self._now, is_receiving=self._is_receiving, is_identity_confirmed=is_confirmed)

    def _get_ambiguity_reason(self, candidate: CaseCandidate, fixed_series: Sequence[SeriesRecord]) -> str | None:
        """Return why a user must confirm an automatic pairing, or None.

        `fixed_series` are the fixed series of all candidates with this moving series, the contoured ones first.
        """
        fixed = candidate.fixed
        moving = candidate.moving
        assert moving is not None
        if candidate.alternatives:
            tied_weightings = {series.weighting for series in candidate.alternatives}
            tied_series = [series for series in candidate.image_series if series.weighting in tied_weightings]
            return f"{_join_labels(tied_series)} match the route equally well; pair the series manually"
        if count_days_between(fixed.header.study_date, moving.header.study_date) is None:
            return f"{fixed.label} or {moving.label} has no valid date, so the interval between them is unknown"
        pairings = self._pairings_by_moving_uid[moving.uid]
        frame_of_reference_uid = fixed.header.frame_of_reference_uid
        if any(other.frame_of_reference_uid == frame_of_reference_uid and not other.is_revoked for other in pairings):
            return None
        if any(other.frame_of_reference_uid != frame_of_reference_uid for other in pairings):
            return (
                f"{moving.label} was already registered to a series in another Frame of Reference; "
                "a re-plan may need a new scan"
            )
        other_fixed = [series for series in fixed_series[:MAX_TIED_SERIES] if series is not fixed]
        if other_fixed and (not self._index.is_contoured(fixed) or self._index.is_contoured(other_fixed[0])):
            return (
                f"{moving.label} also matches {_join_labels(other_fixed)} in another Frame of Reference; "
                "release the correct case"
            )
        return None

    def evaluate_pairs(self, pairs: Collection[SeriesPair]) -> dict[SeriesPair, CaseCandidate]:
        """Return a candidate for each pair of this route whose series are both stored."""
        candidates = (
            self._create_candidate(fixed_uid, moving_uid)
            for route_name, fixed_uid, moving_uid in pairs
            if route_name == self.route.name
        )
        return {candidate.pair: self._evaluate_candidate(candidate) for candidate in candidates if candidate}

    def find_candidates(self) -> list[CaseCandidate]:
        """Return the manually paired candidates, then the automatic ones that they do not replace."""
        automatic_candidates = list(self._iter_automatic_candidates())
        manual_candidates = self._find_manual_candidates(automatic_candidates)
        fixed_by_moving: dict[SeriesRecord | None, list[SeriesRecord]] = defaultdict(list)
        replaced_keys = manual_candidates.keys() | {key.remove_moving_key() for key in manual_candidates}
        automatic_candidates = [candidate for candidate in automatic_candidates if candidate.key not in replaced_keys]
        contoured_first = sorted(automatic_candidates, key=lambda other: not self._index.is_contoured(other.fixed))
        for candidate in contoured_first:
            fixed_by_moving[candidate.moving].append(candidate.fixed)

        candidates = []
        for candidate in [*manual_candidates.values(), *automatic_candidates]:
            candidate = self._evaluate_candidate(candidate)
            is_checked = candidate.state != CaseState.WAITING and not candidate.is_manual
            if is_checked and (reason := self._get_ambiguity_reason(candidate, fixed_by_moving[candidate.moving])):
                if candidate.state == CaseState.HELD:
                    reason = f"{candidate.reason}; {reason}"
                candidate = replace(candidate, state=CaseState.HELD, reason=reason)
            for series_uid in candidate.series_uids:
                self.selection_reasons[series_uid] = f"used; the case is {candidate.state}: {candidate.reason}"
            candidates.append(candidate)
        return candidates
