"""The entry point of matching, which `serve`, `run` and `check --explain` share."""

import math
from collections.abc import Collection, Iterator, Sequence

from daemon.config.routes import Role, Route
from daemon.domain.candidate import CaseCandidate, MatchResult, Pairing, RetrieveRequest, SeriesPair
from daemon.domain.series import SeriesRecord
from daemon.matching.route_matcher import RouteMatcher
from daemon.matching.series_index import SeriesIndex


def _iter_retrieve_requests(matcher: RouteMatcher, candidates: Sequence[CaseCandidate]) -> Iterator[RetrieveRequest]:
    route = matcher.route
    if route.inputs.moving.fetch:
        for candidate in candidates:
            if candidate.moving is None or candidate.moving.incomplete_reason:
                yield RetrieveRequest(route, Role.MOVING, candidate.fixed)
    if route.inputs.fixed.fetch:
        for candidate in candidates:
            if candidate.fixed.incomplete_reason:
                yield RetrieveRequest(route, Role.FIXED, candidate.moving or candidate.fixed)
    moving_series = matcher.accepted_series[Role.MOVING]
    if route.inputs.fixed.fetch and moving_series and not matcher.accepted_series[Role.FIXED]:
        yield RetrieveRequest(route, Role.FIXED, moving_series[0])


def match_series(
    patient_series: Sequence[SeriesRecord],
    routes: Sequence[Route],
    now: float = math.inf,
    pairings: Sequence[Pairing] = (),
    is_receiving: bool = False,
    case_pairs: Collection[SeriesPair] = (),
) -> MatchResult:
    """Find the cases that the series of one patient define.

    With the default `now`, every quiet time has passed. `pairings` are the patient's earlier and manual pairings,
    oldest first. `is_receiving` tells whether a peer is still sending instances of the patient. `case_pairs` are
    those of existing cases, which are evaluated whether or not the matcher would choose them.
    """
    result = MatchResult()
    index = SeriesIndex(sorted(patient_series, key=lambda series: series.uid))
    for route in routes:
        matcher = RouteMatcher(route, index, pairings, now, is_receiving)
        candidates = matcher.find_candidates()
        result.candidates_by_pair |= matcher.evaluate_pairs(case_pairs)
        result.candidates += candidates
        result.retrieve_requests += _iter_retrieve_requests(matcher, candidates)
        result.usable_uids |= matcher.usable_uids
        for candidate in candidates:
            result.used_uids.update(candidate.series_uids)
        for series_uid, reason in matcher.selection_reasons.items():
            result.selection_reasons.setdefault(series_uid, []).append(f"{route.name}: {reason}")
    return result
