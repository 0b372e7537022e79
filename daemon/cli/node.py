"""Commands that start a node or check its config."""

import gc
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from daemon.cli.environment import load_config_or_exit
from daemon.cli.options import DEFAULT_CONFIG_PATH, ConfigOption, JsonOption
from daemon.cli.output import EXIT_FAILURE, exit_with_error, print_json, print_message

if TYPE_CHECKING:
    from daemon.app import Node
    from daemon.config.schema import Config

commands = typer.Typer()

_FAILURE_EXIT_SECONDS = 20.0
_SUPERVISION_INTERVAL_SECONDS = 0.25
# Left out of `check --json`, because a URL can contain a token.
_SECRET_CONFIG_FIELDS: dict[str, Any] = {"webhook": True, "peers": {"__all__": {"dicomweb"}}}


def _schedule_forced_exit(delay_seconds: float) -> None:
    """End the process even if a stalled thread blocks the shutdown. All state is already on disk."""
    timer = threading.Timer(delay_seconds, os._exit, [EXIT_FAILURE])
    timer.daemon = True
    timer.start()


def _supervise_until_stopped(node: Node, stop_requested: threading.Event) -> None:
    from daemon.app import DRAIN_SECONDS

    try:
        while not stop_requested.wait(_SUPERVISION_INTERVAL_SECONDS):
            node.supervisor.check_services()
    except BaseException:
        _schedule_forced_exit(_FAILURE_EXIT_SECONDS)
        raise
    _schedule_forced_exit(DRAIN_SECONDS + _FAILURE_EXIT_SECONDS)


@commands.command("serve")
def serve_node(config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    """Run the node until SIGTERM or Ctrl-C."""
    from daemon.app import Node, StartError
    from daemon.services.supervisor import NodeFailureError
    from daemon.system.logs import configure_json_logging, logger

    config = load_config_or_exit(config_path)
    os.umask(0o077)
    configure_json_logging()
    stop_requested = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_requested.set())
    try:
        node = Node(config, config_path)
        signal.signal(signal.SIGHUP, lambda *_: node.request_reload())
        with node:
            gc.freeze()  # a full collection of the libraries' objects would stall transfers for 0.1 s
            _supervise_until_stopped(node, stop_requested)
    except StartError as error:
        exit_with_error(error)
    except NodeFailureError as error:
        logger.critical(f"the node exits, because {error}", extra={"event": "failed"})
        raise typer.Exit(EXIT_FAILURE) from None


@commands.command("demo")
def start_demo(
    output_directory: Annotated[
        Path, typer.Option("--out", file_okay=False, description="The directory for the report and the results.")
    ] = Path("regfuse-demo"),
    keep_console_open: Annotated[
        bool, typer.Option("--console", description="Serve the console afterwards, until Ctrl-C.")
    ] = False,
) -> None:
    """Send a phantom through a node to a mock treatment planning system, both on loopback."""
    from daemon.app import StartError
    from daemon.services.supervisor import NodeFailureError
    from daemon.tools.demo import run_demo
    from daemon.tools.loopback import LoopbackError

    try:
        run_demo(output_directory, print_message, keep_console_open=keep_console_open)
    except (LoopbackError, StartError, NodeFailureError) as error:
        exit_with_error(error)


def _verify_destinations(config: Config) -> dict[str, str | None]:
    """Return the reason of the failure, or None, for each destination."""
    from daemon.services.peers import verify_peer
    from dicom_io.net.errors import PeerConnectionError

    failure_reasons: dict[str, str | None] = {}
    for name, peer in config.peers.items():
        if not peer.is_destination:
            continue
        try:
            verify_peer(config, peer)
            failure_reasons[name] = None
        except PeerConnectionError as error:
            failure_reasons[name] = str(error)
    return failure_reasons


def _explain_matching(config: Config, path: Path) -> Iterator[dict[str, Any]]:
    """Yield an entry for each unreadable file, and for each series with the reasons that routes use or reject it."""
    from daemon.matching.matcher import match_series
    from daemon.tools.directory_scan import scan_directories

    scan = scan_directories([path])
    for file_path, reason in scan.unreadable_files.items():
        yield {"subject": str(file_path), "findings": [reason]}
    for patient_series in scan.patients.values():
        selection_reasons = match_series(patient_series, config.routes).selection_reasons
        for series in patient_series:
            header = series.header
            name = f'{header.patient.id}: {series.label} "{header.series_description}"'
            exclusion_notes = series.stack.exclusion_notes if series.stack else ()
            yield {
                "subject": f"{name}, {len(series.instances)} instances",
                "uid": series.uid,
                "findings": [*selection_reasons[series.uid], *exclusion_notes],
            }


@commands.command("check")
def check_config(
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    should_verify: Annotated[
        bool, typer.Option("--echo", description="Verify the connection to each destination.")
    ] = False,
    explain_path: Annotated[
        Path | None,
        typer.Option("--explain", exists=True, description="Show how the routes match the series in this directory."),
    ] = None,
    should_print_schema: Annotated[
        bool, typer.Option("--schema", description="Print the JSON Schema of the config and exit.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Validate the config file."""
    from daemon.system.logs import silence_library_logs
    from daemon.workflows.registry import get_config_type

    if should_print_schema:
        print_json(get_config_type().model_json_schema())
        return
    silence_library_logs()
    config = load_config_or_exit(config_path)
    failure_reasons = _verify_destinations(config) if should_verify else {}
    explanations = list(_explain_matching(config, explain_path)) if explain_path else []
    if as_json:
        config_values = config.model_dump(mode="json", by_alias=True, exclude=_SECRET_CONFIG_FIELDS)
        print_json({"config": config_values, "unreachable": failure_reasons, "series": explanations})
    else:
        print_message(f"{config_path} is valid: {len(config.peers)} peers, {len(config.routes)} routes")
        for name, reason in failure_reasons.items():
            print_message(f"{name}: {reason or 'verification succeeded'}", style="red" if reason else "green")
        for explanation in explanations:
            print_message("\n  ".join([explanation["subject"], *explanation["findings"]]))
    if any(failure_reasons.values()):
        raise typer.Exit(EXIT_FAILURE)
