"""Commands that show a node's cases and audit trail, whether or not the node is running."""

from typing import Annotated, Any

import typer

from daemon.cli.environment import load_config_or_exit, open_database
from daemon.cli.options import DEFAULT_CONFIG_PATH, MAX_ROW_ID, CaseIdArgument, ConfigOption, JsonOption
from daemon.cli.output import EXIT_USAGE, exit_with_error, print_json, print_message, print_table

commands = typer.Typer()

LimitOption = Annotated[
    int, typer.Option("--limit", ge=1, le=MAX_ROW_ID, description="The maximum number of rows; the newest are kept.")
]


@commands.command("cases")
def list_cases(
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    state_name: Annotated[
        str | None, typer.Option("--state", description="List only cases in this state, such as held.")
    ] = None,
    search_text: Annotated[
        str, typer.Option("--search", description="Words of the patient's name or ID, or a case ID.")
    ] = "",
    limit: LimitOption = 50,
    as_json: JsonOption = False,
) -> None:
    """List the cases, newest first."""
    from daemon.cases.queries import get_case_summary
    from daemon.domain.enums import CaseState

    if state_name and state_name not in CaseState:
        exit_with_error(f'--state "{state_name}" is not one of {", ".join(CaseState)}', EXIT_USAGE)
    state = CaseState(state_name) if state_name else None
    with open_database(load_config_or_exit(config_path)) as database:
        cases = database.cases.search_cases(limit, state, search_text=search_text)
        summaries = [get_case_summary(database, case) for case in cases]
    if as_json:
        print_json(summaries)
    else:
        print_table(summaries, "id", "updated", "patient", "series", "state", "reason")


def _print_section(title: str, rows: list[dict[str, Any]], *columns: str) -> None:
    print_message(f"\n{title}", style="bold")
    print_table(rows, *columns)


def _print_case_details(details: dict[str, Any]) -> None:
    """Print the document that `show --json` prints, under the same keys."""
    for key, value in details.items():
        if isinstance(value, str | int) and not isinstance(value, bool):
            print_message(f"{key}: {value}")
    print_message(f"actions: {', '.join(details['actions'])}")
    inputs = [series | {"patient": " ".join(series["patient"].values())} for series in details["inputs"]]
    checks = [check | {"value": f"{check['value']:.3g}"} for check in details["quality"].get("checks", ())]
    notes = [{"note": note} for note in details["quality"].get("notes", ())]
    _print_section("Inputs", inputs, "label", "images", "description", "patient", "uid")
    _print_section("Checks", checks, "limit_name", "value", "limit", "passed")
    _print_section("Notes", notes, "note")
    _print_section("Deliveries", details["deliveries"], "destination", "output", "objects", "state", "detail")
    _print_section("History", details["history"], "at", "actor", "event", "detail")


@commands.command("show")
def show_case(
    case_id: CaseIdArgument, config_path: ConfigOption = DEFAULT_CONFIG_PATH, as_json: JsonOption = False
) -> None:
    """Show a case: its inputs, checks, deliveries and history."""
    from daemon.cases.queries import get_case_details

    with open_database(load_config_or_exit(config_path)) as database:
        details = get_case_details(database, case_id)
    if as_json:
        print_json(details)
    else:
        _print_case_details(details)


@commands.command("audit")
def show_audit_trail(
    config_path: ConfigOption = DEFAULT_CONFIG_PATH, limit: LimitOption = 100, as_json: JsonOption = False
) -> None:
    """Print the audit trail."""
    from daemon.cases.queries import list_audit_entries

    with open_database(load_config_or_exit(config_path)) as database:
        entries = list_audit_entries(database, None, limit)
    if as_json:
        print_json(entries)
    else:
        print_table(entries, "at", "actor", "case_id", "event", "detail")
