"""`regfuse demo`: a head phantom, sent through a real node to a mock treatment planning system."""

import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydicom import dcmread, uid

from daemon.app import Node
from daemon.config.schema import ConsoleConfig
from daemon.domain.enums import CaseState
from daemon.system.logs import silence_library_logs
from daemon.tools.loopback import LoopbackError, start_loopback_environment
from daemon.tools.mock_peers import find_free_port
from daemon.workflows.registry import get_workflow
from dicom_io.readers.files import group_files_by_sop_class
from dicom_io.readers.registrations import read_deformable_registration, read_rigid_registration
from dicom_io.readers.series import read_series_directory
from dicom_io.writers.phantom import write_head_phantom
from pipeline.core.stage import Stage
from pipeline.core.transforms import RigidTransform, Transform
from pipeline.head.phantom.patient import HeadPhantom
from pipeline.head.phantom.protocols import Contrast

_USER_NAME = "demo"
_SUPERVISION_INTERVAL_SECONDS = 0.25


def _create_route() -> dict[str, Any]:
    return {
        "name": "head",
        "inputs": {"fixed": {"modality": "CT"}, "moving": {"modality": "MR"}, "contours": {}},
        "quiet": "1s",
        "send": {"tps": get_workflow("head").default_outputs},
    }


def _format_errors(phantom: HeadPhantom, phantom_directory: Path, received_paths: Sequence[Path]) -> str:
    """Measure the target registration error from the registration objects that the mock TPS received."""
    paths_by_class = group_files_by_sop_class(received_paths)
    rigid_path = paths_by_class[uid.SpatialRegistrationStorage][0]
    deformable_path = paths_by_class[uid.DeformableSpatialRegistrationStorage][0]
    frame_of_reference_uid = read_series_directory(phantom_directory / "t2").header.frame_of_reference_uid
    transforms: dict[str, Transform] = {
        "before": RigidTransform(),
        "after rigid": read_rigid_registration(rigid_path, frame_of_reference_uid),
        "after deformable": read_deformable_registration(deformable_path, frame_of_reference_uid),
    }
    lines = ["Mean target registration error"]
    for label, transform in transforms.items():
        lines.append(f"  {label:17}{phantom.compute_mean_tre_mm(transform, Contrast.T2):6.2f} mm")
    return "\n".join(lines)


def _extract_report(received_paths: Sequence[Path], pdf_path: Path) -> None:
    document = dcmread(group_files_by_sop_class(received_paths)[uid.EncapsulatedPDFStorage][0])
    pdf_path.write_bytes(document.EncapsulatedDocument[: document.EncapsulatedDocumentLength])


def _serve_console(node: Node, console: ConsoleConfig, print_message: Callable[[str], None]) -> None:
    password = secrets.token_urlsafe(9)
    node.context.database.users.set_password(_USER_NAME, password, actor=_USER_NAME)
    print_message(f"Console: {console.url} (user name {_USER_NAME}, password {password}). Press Ctrl-C to stop.")
    with suppress(KeyboardInterrupt):
        while True:
            node.supervisor.check_services()
            time.sleep(_SUPERVISION_INTERVAL_SECONDS)


def run_demo(output_directory: Path, print_message: Callable[[str], None], *, keep_console_open: bool) -> None:
    """Register the phantom, print its errors and save the report. Raises `LoopbackError` if it does not pass."""
    silence_library_logs()
    phantom = HeadPhantom()
    received_directory = output_directory / "demo-received"
    report_path = output_directory / "report.pdf"
    config_sections = {"console": {"port": find_free_port()}} if keep_console_open else {}
    shutil.rmtree(received_directory, ignore_errors=True)
    print_message("Starting the node. The first start compiles its kernels, which takes up to a minute.")
    with (
        TemporaryDirectory(prefix="regfuse-") as temporary_directory,
        start_loopback_environment([_create_route()], received_directory, config_sections=config_sections) as loopback,
    ):
        config = loopback.node.context.config
        phantom_directory = Path(temporary_directory)
        write_head_phantom(phantom, phantom_directory, [Contrast.T2])
        loopback.wait_until_ready()
        paths = sorted(phantom_directory.rglob("*.dcm"))
        print_message(f"Sending a phantom's CT, T2 and contours ({len(paths)} instances) to port {config.node.port}")
        case, received_paths = loopback.run_case(paths, lambda progress: print_message(f"  {progress}"))
        if case.state != CaseState.DONE or case.outcome != Stage.DEFORMABLE:
            raise LoopbackError(f"the phantom's deformable registration was not delivered: {case.reason}")
        print_message(_format_errors(phantom, phantom_directory, received_paths))
        _extract_report(received_paths, report_path)
        print_message(f"Report: {report_path}")
        print_message(f"Instances that the planning system received: {received_directory}")
        if config.console:
            _serve_console(loopback.node, config.console, print_message)
