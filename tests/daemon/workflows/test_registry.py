"""A workflow that is added in one module, with one line of registration, works through every interface."""

import json
import os

import httpx
import numpy as np
import pytest
from pydicom import dcmread

from daemon.tools.mock_peers import LOOPBACK_HOST, MockTps, find_free_port
from dicom_io.readers.registrations import read_rigid_registration
from pipeline.core.grid import Grid
from pipeline.core.volume import Volume
from tests.support.config import create_config_values
from tests.support.dicom_files import list_dicom_files
from tests.support.node_process import NodeProcess
from tests.support.programs import run_storescu
from tests.support.requirements import REPOSITORY_ROOT
from tests.support.results import extract_pdf_text
from tests.support.series_factory import create_random_volume
from tests.support.waiting import wait_until

REGISTRATION = f"""
    import sys
    sys.path.append({str(REPOSITORY_ROOT)!r})
    from daemon.workflows.registry import register_workflow
    from tests.daemon.workflows.toy_workflow import ToyWorkflow

    register_workflow(ToyWorkflow())
"""


@pytest.mark.integration
def test_a_toy_workflow_is_configured_checked_reviewed_and_delivered(tmp_path, series_factory):
    volume = create_random_volume()
    translation_mm = np.array([3, 4, 0])
    shifted_grid = Grid(volume.grid.shape, volume.grid.origin_mm + translation_mm, volume.grid.spacing_vectors)
    ct = series_factory.write_series("CT", volume=volume)
    mr = series_factory.write_series("T2", volume=Volume(volume.voxels, shifted_grid))
    with MockTps(tmp_path / "tps") as tps:
        values = create_config_values(tps.port, ["alignment"]) | {"console": {"port": find_free_port()}}
        values["routes"][0] |= {"workflow": "toy", "gate": {"max_center_distance_mm": 4}}
        with NodeProcess(tmp_path / "node", values, REGISTRATION) as node:
            assert run_storescu(node.port, list_dicom_files(ct, mr)).returncode == 0
            case = node.wait_for_case("P1", "held")
            assert "Distance between the centers is 5 mm (max_center_distance_mm: 4)" in case.reason
            wait_until(lambda: node.wait_for_case("P1", "held").is_report_written)
            report_path = node.database.results_directory / case.directory_name / "report.pdf"
            assert "Distance between the centers (mm)" in extract_pdf_text(report_path)

            node.database.users.set_password("anna", "a long password", "test")
            with httpx.Client(
                base_url=f"http://{LOOPBACK_HOST}:{values['console']['port']}", trust_env=False
            ) as console:
                console.post("/login", data={"name": "anna", "password": "a long password"}, timeout=120)
                assert "Distance between the centers (mm)" in console.get(f"/cases/{case.id}", timeout=120).text

            environment = os.environ | {"PYTHONPATH": str(tmp_path / "node")}  # for the same registration
            assert node.run_command("release", case.id, env=environment).returncode == 0
            node.wait_for_case("P1", "done")
            details = json.loads(node.run_command("show", case.id, "--json", env=environment).stdout)
    assert details["quality"]["figures"] == {"center_distance_mm": pytest.approx(5)}
    (path,) = tps.received_paths
    assert dcmread(path).SeriesDescription.startswith("RIGID centers T2")
    transform = read_rigid_registration(path, dcmread(list_dicom_files(mr)[0]).FrameOfReferenceUID)
    assert np.allclose(transform.transform_points(np.zeros(3)), translation_mm)
