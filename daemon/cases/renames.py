"""Keeps cases and queues with their route or peer when the config renames or removes it."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from daemon.config.routes import Role, Route
from daemon.config.schema import Config, PeerConfig
from daemon.database.config_names import NameKind, Signature
from daemon.database.node_database import NodeDatabase
from daemon.domain.errors import InvalidActionError
from daemon.domain.transitions import CaseEvent
from daemon.system.hashing import compute_fingerprint

_MAX_LISTED_CASES = 20


def _hash_settings(*settings: Any) -> Signature:
    return [compute_fingerprint([json.dumps(values, sort_keys=True)]) for values in settings]


def _create_route_signature(route: Route) -> Signature:
    peer_references: Any = {"name": True, "send": True, "inputs": {role.value: {"senders", "fetch"} for role in Role}}
    return _hash_settings(
        route.model_dump(mode="json", exclude={"name"}),
        route.model_dump(mode="json", exclude=peer_references),
        [route.workflow, *(route.inputs.get_image_input(role).modality for role in Role)],
    )


def _create_peer_signature(peer: PeerConfig) -> Signature:
    """A destination needs the same address, since only a user may decide to send results elsewhere."""
    address = [peer.ae_title, peer.host, peer.port, str(peer.dicomweb)]
    return _hash_settings(address) if peer.is_destination else _hash_settings(address, peer.ae_title)


def _find_renames(stored: Mapping[str, Signature], current: Mapping[str, Signature]) -> dict[str, str]:
    """Return the new name of each name that is gone, if exactly one new name has the same settings."""
    removed = {name: signature for name, signature in stored.items() if name not in current}
    added = {name: signature for name, signature in current.items() if name not in stored}
    renames = {}
    for level in range(max(map(len, removed.values()), default=0)):
        for value in {signature[level] for signature in removed.values() if level < len(signature)}:
            old_names = [name for name, signature in removed.items() if value in signature[level : level + 1]]
            new_names = [name for name, signature in added.items() if value in signature[level : level + 1]]
            if len(old_names) == len(new_names) == 1:
                renames[old_names[0]] = new_names[0]
                del removed[old_names[0]]
                del added[new_names[0]]
    return renames


def _apply_renames(database: NodeDatabase, kind: NameKind, current: Mapping[str, Signature]) -> None:
    names = database.config_names
    stored = names.get_signatures(kind)
    renames = _find_renames(stored, current)
    for old_name, new_name in renames.items():
        if kind is NameKind.ROUTE:
            names.rename_route(old_name, new_name)
        else:
            names.rename_peer(old_name, new_name)
        database.audit.record_event("renamed", f'{kind} "{old_name}" is now "{new_name}"')
    # A removed name is recognized in a later config only if all its settings are the same.
    removed = {name: signature[:1] for name, signature in stored.items() if name not in renames}
    names.replace_signatures(kind, {**removed, **current})


def _list_usable_names(config: Config, kind: NameKind) -> Collection[str]:
    if kind is NameKind.ROUTE:
        return [route.name for route in config.routes]
    return [name for name, peer in config.peers.items() if peer.is_destination]


def report_stranded_cases(database: NodeDatabase, config: Config, kind: NameKind) -> None:
    """Raise an alert for each route or destination that open cases need and `config` lacks."""
    for name, case_ids in database.config_names.list_open_case_ids(kind).items():
        if name in _list_usable_names(config, kind):
            continue
        listed_ids = ", ".join(map(str, case_ids[:_MAX_LISTED_CASES]))
        detail = (
            f'the config lacks the {kind} "{name}", which {len(case_ids)} open cases need ({listed_ids}); '
            f"restore the {kind}, run `regfuse redirect {kind} {name} NEW_NAME`, or discard the cases"
        )
        database.audit.record_event("stranded", detail, alert=True)


def adopt_config(database: NodeDatabase, config: Config) -> None:
    """Follow the renames in a config that comes into use, alert for stranded cases, and match the open cases again."""
    with database.transaction():
        peer_signatures = {name: _create_peer_signature(peer) for name, peer in config.peers.items()}
        _apply_renames(database, NameKind.PEER, peer_signatures)
        route_signatures = {route.name: _create_route_signature(route) for route in config.routes}
        _apply_renames(database, NameKind.ROUTE, route_signatures)
        for kind in NameKind:
            report_stranded_cases(database, config, kind)
        database.match_queue.schedule_open_patients()


def _require_same_modalities(database: NodeDatabase, old_name: str, route: Route) -> None:
    for case_id in database.config_names.list_open_case_ids(NameKind.ROUTE).get(old_name, ()):
        case = database.cases.get_case(case_id)
        modalities = {
            series.uid: series.header.modality for series in database.series.list_by_patient(case.patient_key)
        }
        for role, series_uid in case.inputs.series_uids.items():
            expected_modality = route.inputs.get_image_input(Role(role)).modality
            if modalities.get(series_uid, expected_modality) != expected_modality:
                raise InvalidActionError(
                    f'the {role} series of case {case_id} is not {expected_modality}, which "{route.name}" requires'
                )


def _redirect_deliveries(database: NodeDatabase, old_name: str, new_name: str, user: str) -> int:
    case_ids = database.config_names.redirect_deliveries(old_name, new_name)
    for case_id in case_ids:
        case = database.cases.get_case(case_id)
        database.outbox.requeue_deliveries(case)
        database.cases.apply_event(case, CaseEvent.RESEND, f'redirected to "{new_name}" by {user}', actor=user)
        database.outbox.finalize_case_delivery(case_id)
    return len(case_ids)


def redirect_cases(database: NodeDatabase, config: Config, kind: NameKind, names: tuple[str, str], user: str) -> int:
    """Move the cases of a route or destination that is gone to one in `config`. Return the number of cases.

    `names` are the old and the new name. Raises `InvalidActionError`.
    """
    old_name, new_name = names
    usable_names = _list_usable_names(config, kind)
    if old_name in usable_names:
        raise InvalidActionError(f'the {kind} "{old_name}" is still in the config; remove it first')
    if new_name not in usable_names:
        raise InvalidActionError(f'"{new_name}" cannot take over the cases; choose from: {", ".join(usable_names)}')
    with database.transaction():
        if kind is NameKind.ROUTE and (route := config.get_route(new_name)):
            _require_same_modalities(database, old_name, route)
            case_count = database.config_names.rename_route(old_name, new_name)
        else:
            case_count = _redirect_deliveries(database, old_name, new_name, user)
        if not case_count:
            raise InvalidActionError(f'no case needs the {kind} "{old_name}"')
        detail = f'{case_count} cases of the {kind} "{old_name}" moved to "{new_name}" by {user}'
        database.audit.record_event("redirected", detail, actor=user)
        database.match_queue.schedule_open_patients()
    return case_count
