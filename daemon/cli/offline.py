"""Commands that compute without a running node."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from daemon.cli.environment import get_system_user, load_config_or_exit, open_database
from daemon.cli.options import DEFAULT_CONFIG_PATH, ConfigOption
from daemon.cli.output import EXIT_FAILURE, EXIT_USAGE, exit_with_error, print_message, stderr

if TYPE_CHECKING:
    from daemon.config.routes import Route
    from daemon.config.schema import Config
    from daemon.database.node_database import NodeDatabase
    from daemon.tools.batch_results import BatchResult
    from daemon.tools.commissioning.runs import TrialResult

commands = typer.Typer()

ResolutionOption = Annotated[
    Literal["quick", "standard", "clinical"],
    typer.Option("--resolution", description="The phantom's resolution; clinical has a 512x512x300 CT."),
]
_STATUS_STYLES = {"passed": "green", "rigid only": "yellow", "held": "yellow", "skipped": "dim"}


def _print_batch_result(result: BatchResult) -> None:
    fields = (result.status, result.patient_id, result.subject, result.reason)
    print_message(": ".join(filter(None, fields)), style=_STATUS_STYLES.get(result.status, "red"))
    for note in result.quality.notes if result.quality else ():
        print_message(f"  {note}")
    if result.directory:
        label = "results of an earlier run" if result.is_resumed else "results"
        print_message(f"  {label} in {result.directory}")


@commands.command("run")
def run_batch(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="paths", exists=True, description="DICOM directories or files of any number of patients."
        ),
    ],
    output_directory: Annotated[
        Path,
        typer.Option("--out", file_okay=False, description="The directory for summary.csv and each case's results."),
    ],
    config_path: Annotated[
        Path | None, typer.Option("--config", description="Use the routes of this config file.")
    ] = None,
) -> None:
    """Register the series in directories. Repeating the command resumes an interrupted run.

    Exit status: 0 all cases passed, 3 a case was held or is rigid only, 1 a failure or an unreadable
    input, 2 a usage error.
    """
    from daemon.system.logs import silence_library_logs
    from daemon.tools.batch import BatchRunner
    from daemon.tools.batch_results import get_exit_status
    from pipeline.core.errors import InvalidInputError

    silence_library_logs()
    config = load_config_or_exit(config_path) if config_path else None
    results = []
    with stderr.status("starting") as spinner:
        try:
            for result in BatchRunner(config, output_directory, spinner.update).process_paths(paths):
                results.append(result)
                spinner.stop()
                _print_batch_result(result)
                spinner.start()
        except OSError as error:
            exit_with_error(f"{error.filename}: {error.strerror}")
        except InvalidInputError as error:
            exit_with_error(error)
    if not any(result.is_case for result in results):
        exit_with_error("no case was found: no patient has a fixed and a moving series that a route accepts")
    raise typer.Exit(get_exit_status(results))


@commands.command("phantom")
def write_phantom(
    output_directory: Annotated[Path, typer.Option("--out", file_okay=False, description="A new or empty directory.")],
    seed: Annotated[int, typer.Option("--seed", ge=0, description="Each seed gives a different anatomy.")] = 0,
    size: Annotated[
        float, typer.Option("--size", ge=0.7, le=1.1, description="The scale: 1 is an adult, 0.75 a small child.")
    ] = 1.0,
    resolution: ResolutionOption = "standard",
    rotation_degrees: Annotated[
        float, typer.Option("--turn", ge=0, le=180, description="The rotation between CT and MR, in degrees.")
    ] = 12.0,
    warp_mm: Annotated[
        float, typer.Option("--warp", ge=0, le=5, description="The root mean square deformation of the MR, in mm.")
    ] = 2.0,
    has_metal: Annotated[bool, typer.Option("--metal/--no-metal", description="Add dental fillings.")] = False,
    is_liver: Annotated[
        bool, typer.Option("--liver", description="Write an abdominal CT and a liver ultrasound instead.")
    ] = False,
) -> None:
    """Write a synthetic patient: CT, T1 and T2 series with contours, and ground-truth landmarks."""
    from daemon.reporting.csv_files import LANDMARKS_FILE, write_landmarks
    from dicom_io.writers.phantom import write_head_phantom, write_liver_phantom
    from pipeline.head.phantom.patient import HeadPhantom
    from pipeline.liver.phantom.patient import LiverPhantom

    if output_directory.exists() and any(output_directory.iterdir()):
        exit_with_error(f"--out {output_directory} is not empty", EXIT_USAGE)
    with stderr.status("simulating the images"):
        if is_liver:
            liver_phantom = LiverPhantom(seed)
            view = liver_phantom.simulate_view()
            write_liver_phantom(liver_phantom, [view], output_directory, f"PHANTOM-LIVER-{seed}")
            fixed_mm, moving_mm = view.create_landmarks()
        else:
            head_phantom = HeadPhantom(seed, size, resolution, rotation_degrees, warp_mm, has_metal)
            write_head_phantom(head_phantom, output_directory)
            fixed_mm, moving_mm = head_phantom.create_landmarks("T2")
        write_landmarks(fixed_mm, moving_mm, output_directory / LANDMARKS_FILE)
    print_message(f"wrote the phantom to {output_directory}")


def _print_trial_result(result: TrialResult) -> None:
    from daemon.tools.commissioning.record import format_measurement, format_pass_or_fail

    details = "; ".join(map(format_measurement, result.measurements)) or result.reason
    line = f"{format_pass_or_fail(result.passed)}: {result.name}: verdict {result.verdict}: {details}"
    print_message(line, style=None if result.passed else "red")


def _commission_route(
    config: Config,
    database: NodeDatabase,
    route: Route,
    *,
    output_directory: Path,
    case_directories: Sequence[Path],
    resolution: str,
    keep_phantoms: bool,
) -> bool:
    """Run the site's cases and the phantom trials, write the report, and return whether all trials passed."""
    from daemon.tools.commissioning.record import format_pass_or_fail, write_commissioning_record
    from daemon.tools.commissioning.runs import get_commissioning_state, run_phantom_trials, run_site_case

    state = get_commissioning_state(route)
    site_results: list[TrialResult] = []
    for case_number, case_directory in enumerate(case_directories, 1):
        result_directory = output_directory / f"{route.name}-case-{case_number}"
        site_results += run_site_case(config, route, case_directory, result_directory)
    phantom_results = []
    for result in run_phantom_trials(config, route, output_directory, resolution, keep_phantoms=keep_phantoms):
        phantom_results.append(result)
        _print_trial_result(result)
    report_path = output_directory / f"{route.name}.pdf"
    write_commissioning_record(route.name, state, phantom_results, site_results, report_path)
    passed = all(result.passed for result in phantom_results)
    database.commissionings.save_record(route.name, state if passed else None, get_system_user())
    print_message(f"route {route.name} {format_pass_or_fail(passed)}; the report is {report_path}")
    return passed


@commands.command("commission")
def commission_routes(
    output_directory: Annotated[
        Path, typer.Option("--out", file_okay=False, description="The directory for the reports.")
    ] = Path("commissioning"),
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    route_name: Annotated[str | None, typer.Option("--route", description="Commission only this route.")] = None,
    case_directories: Annotated[
        list[Path] | None,
        typer.Option(
            "--case", exists=True, file_okay=False, description="A case of the site, with landmarks.csv or contours."
        ),
    ] = None,
    keep_phantoms: Annotated[
        bool, typer.Option("--export", description="Keep the phantoms, their ground truth and their results.")
    ] = False,
    resolution: ResolutionOption = "standard",
) -> None:
    """Run phantoms with a known ground truth through each route, on loopback. The exit status is 1 if one fails."""
    from daemon.app import StartError
    from daemon.services.supervisor import NodeFailureError
    from daemon.system.logs import silence_library_logs
    from daemon.tools.loopback import LoopbackError
    from pipeline.core.errors import InvalidInputError

    silence_library_logs()
    config = load_config_or_exit(config_path)
    routes = [route for route in config.routes if route_name in (None, route.name)]
    if not routes or (case_directories and len(routes) > 1):
        route_names = ", ".join(route.name for route in config.routes)
        exit_with_error(f"select one of the routes with --route: {route_names}", EXIT_USAGE)
    all_passed = True
    with open_database(config, create=True) as database:
        try:
            for route in routes:
                all_passed &= _commission_route(
                    config,
                    database,
                    route,
                    output_directory=output_directory,
                    case_directories=case_directories or (),
                    resolution=resolution,
                    keep_phantoms=keep_phantoms,
                )
        except (InvalidInputError, LoopbackError, StartError, NodeFailureError, OSError) as error:
            exit_with_error(error)
    if not all_passed:
        raise typer.Exit(EXIT_FAILURE)
