"""Commands that change a node's cases, whether or not the node is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from daemon.cli.environment import get_system_user, load_config_or_exit, open_database
from daemon.cli.options import DEFAULT_CONFIG_PATH, MAX_ROW_ID, CaseIdArgument, ConfigOption, JsonOption
from daemon.cli.output import EXIT_USAGE, exit_with_error, print_json, print_message, print_table

if TYPE_CHECKING:
    from daemon.cases.actions import CaseActions
    from daemon.database.node_database import NodeDatabase

commands = typer.Typer()

CommentOption = Annotated[str, typer.Option("--comment", description="A comment for the audit trail.")]
ConfirmIdentityOption = Annotated[
    bool,
    typer.Option(
        "--confirm-identity", description="Confirm that the series are of one patient despite an identity conflict."
    ),
]


@contextmanager
def _open_case_actions(config_path: Path, comment: str) -> Iterator[tuple[NodeDatabase, CaseActions]]:
    from daemon.cases.actions import CaseActions

    config = load_config_or_exit(config_path)
    with open_database(config) as database:
        yield database, CaseActions(database, config, get_system_user(), comment)


def _print_result(json_value: dict[str, Any], message: str, as_json: bool) -> None:
    if as_json:
        print_json(json_value)
    else:
        print_message(message)


def _print_case_state(case_id: int, state: str, as_json: bool) -> None:
    _print_result({"id": case_id, "state": state}, f"case {case_id} is {state}", as_json)


def _print_delivered_series(delivered: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json({"delivered": delivered})
    else:
        print_message("Done. These series were already delivered, and must be removed at their destination:")
        print_table(delivered, "case", "destination", "output", "objects", "series_uid")


@commands.command("retry")
def retry_case(
    case_id: CaseIdArgument,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    comment: CommentOption = "",
    as_json: JsonOption = False,
) -> None:
    """Send the undelivered results of a case again or, if there are none, compute the case again."""
    with _open_case_actions(config_path, comment) as (database, actions):
        next_case = database.cases.get_case(actions.retry_case(case_id))
    _print_case_state(next_case.id, next_case.state, as_json)


@commands.command("resend")
def resend_case(
    case_id: CaseIdArgument,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    comment: CommentOption = "",
    as_json: JsonOption = False,
) -> None:
    """Send all results of a delivered case again, with the same UIDs."""
    with _open_case_actions(config_path, comment) as (_, actions):
        actions.resend_case(case_id)
    _print_case_state(case_id, "sending", as_json)


@commands.command("release")
def release_case(
    case_id: CaseIdArgument,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    rigid_only: Annotated[bool, typer.Option("--rigid-only", description="Send only the rigid results.")] = False,
    deformable: Annotated[
        bool, typer.Option("--deformable", description="Send the deformable results although their checks failed.")
    ] = False,
    confirm_identity: ConfirmIdentityOption = False,
    comment: CommentOption = "",
    as_json: JsonOption = False,
) -> None:
    """Release a held case, or the deformable result of a case that was sent rigid only."""
    from daemon.domain.job import ReleaseScope

    if rigid_only and deformable:
        exit_with_error("give only one of --rigid-only and --deformable", EXIT_USAGE)
    scope = ReleaseScope.ALL
    if rigid_only:
        scope = ReleaseScope.RIGID
    elif deformable:
        scope = ReleaseScope.DEFORMABLE
    with _open_case_actions(config_path, comment) as (_, actions):
        released_id = actions.release_case(case_id, scope, confirm_identity=confirm_identity)
    _print_result({"id": released_id, "released": True}, f"case {released_id} is released", as_json)


@commands.command("discard")
def discard_case(
    case_id: CaseIdArgument,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    comment: CommentOption = "",
    as_json: JsonOption = False,
) -> None:
    """Discard a case and cancel its pending deliveries."""
    with _open_case_actions(config_path, comment) as (_, actions):
        actions.discard_case(case_id)
    _print_case_state(case_id, "discarded", as_json)


@commands.command("pair")
def pair_series(
    fixed_uid: Annotated[
        str, typer.Argument(metavar="fixed", description="The Series Instance UID of the fixed series.")
    ],
    moving_uid: Annotated[
        str, typer.Argument(metavar="moving", description="The Series Instance UID of the moving series.")
    ],
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    route_name: Annotated[
        str | None, typer.Option("--route", description="The route; required if the config has several.")
    ] = None,
    confirm_identity: ConfirmIdentityOption = False,
    comment: CommentOption = "",
    as_json: JsonOption = False,
) -> None:
    """Select the fixed and the moving series of a case manually."""
    with _open_case_actions(config_path, comment) as (_, actions):
        actions.pair_series(fixed_uid, moving_uid, route_name, confirm_identity=confirm_identity)
    json_value = {"fixed": fixed_uid, "moving": moving_uid, "paired": True}
    _print_result(json_value, "the series are paired; see `regfuse cases`", as_json)


@commands.command("withdraw")
def withdraw_case(
    case_id: CaseIdArgument,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    comment: CommentOption = "",
    as_json: JsonOption = False,
) -> None:
    """Mark a case as not to be used, and list its delivered series."""
    with _open_case_actions(config_path, comment) as (_, actions):
        _print_delivered_series(actions.withdraw_case(case_id), as_json)


@commands.command("redirect")
def redirect_stranded_cases(
    kind: Annotated[Literal["route", "peer"], typer.Argument(description="What the names refer to.")],
    old_name: Annotated[str, typer.Argument(metavar="old", description="The name that the config no longer has.")],
    new_name: Annotated[str, typer.Argument(metavar="new", description="The route or peer that takes over.")],
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: JsonOption = False,
) -> None:
    """Move the cases of a removed route, or the deliveries of a removed peer, to another."""
    from daemon.cases.renames import redirect_cases
    from daemon.database.config_names import NameKind

    config = load_config_or_exit(config_path)
    with open_database(config) as database:
        case_count = redirect_cases(database, config, NameKind(kind), (old_name, new_name), get_system_user())
    _print_result({"cases": case_count}, f'{case_count} cases moved to "{new_name}"', as_json)


def _find_patient_key(
    database: NodeDatabase, patient_id: str | None, case_id: int | None, series_uid: str | None
) -> str:
    from daemon.domain.identity import get_patient_key
    from dicom_io.readers.headers import Patient

    if case_id is not None:
        return database.cases.get_case(case_id).patient_key
    if series_uid is not None:
        return database.series.find_patient_key(series_uid) or exit_with_error(f"the node has no series {series_uid}")
    return get_patient_key(Patient(id=patient_id or ""))


@commands.command("purge")
def purge_patient_data(
    patient_id: Annotated[str | None, typer.Argument(metavar="patient_id", description="The Patient ID.")] = None,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    case_id: Annotated[
        int | None, typer.Option("--case", ge=1, le=MAX_ROW_ID, description="Select the patient of this case.")
    ] = None,
    series_uid: Annotated[
        str | None, typer.Option("--series", description="Select the patient of this Series Instance UID.")
    ] = None,
    is_confirmed: Annotated[bool, typer.Option("--yes", description="Do not ask for confirmation.")] = False,
    comment: Annotated[
        str, typer.Option("--comment", description="Not stored, because it could identify the patient.")
    ] = "",
    as_json: JsonOption = False,
) -> None:
    """Delete all of a patient's data from the node, so that corrected data can be sent."""
    from daemon.cases.purge import purge_patient

    if sum(selector is not None for selector in (patient_id, case_id, series_uid)) != 1:
        exit_with_error("give exactly one of PATIENT_ID, --case and --series", EXIT_USAGE)
    if not is_confirmed:
        typer.confirm("Delete every series and result of this patient from the node?", abort=True, err=True)
    with open_database(load_config_or_exit(config_path)) as database:
        patient_key = _find_patient_key(database, patient_id, case_id, series_uid)
        _print_delivered_series(purge_patient(database, patient_key, get_system_user()), as_json)
