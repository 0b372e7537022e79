"""Drive a node through its public interfaces on loopback.

The tests and `create_fixture.py` share this module, so it imports nothing from the product and runs on Python 3.11.
"""

import hashlib
import json
import os
import re
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import deepcopy
from html import unescape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import httpx
import numpy as np
from PIL import Image
from pydicom import Dataset, dcmread, uid
from pynetdicom import AE, StoragePresentationContexts, evt
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance
from scipy.ndimage import map_coordinates

ARCHIVE_PATH = Path(__file__).with_name("release-b414b5a.tar.xz")
DATABASE_PATH = "database/ledger.sqlite"
RESULTS_PATH = "images/results"
REGFUSE = Path(sys.executable).with_name("regfuse")
LOOPBACK = "127.0.0.1"
USER_NAME = "physicist"
PASSWORD = "upgrade-fixture-password"
# A first start compiles the numba kernels.
TIMEOUT_SECONDS = 300
NETWORK_TIMEOUT_SECONDS = 60
PORT_VARIABLES = ("DICOM_PORT", "SCP_PORT", "HTTP_PORT", "CONSOLE_PORT", "WEBHOOK_PORT")
SETTLED_STATES = ("done", "held", "failed")


def wait_until(probe, description):
    """Return the first true result of `probe`, or raise `TimeoutError` after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timeout after {TIMEOUT_SECONDS} s while waiting for {description}")
        time.sleep(0.1)
    return result


def find_free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


class StorageSCP:
    """A Storage and Storage Commitment SCP that answers to every called AE title."""

    def __init__(self):
        self.instances = []  # (called AE title, dataset)
        self.get_status = lambda dataset: 0x0000
        self.confirms_commitment = True
        self._ae = AE()
        self._ae.dimse_timeout = 5
        for context in StoragePresentationContexts:
            self._ae.add_supported_context(context.abstract_syntax)
        self._ae.add_supported_context(StorageCommitmentPushModel)
        handlers = [(evt.EVT_C_STORE, self._handle_c_store), (evt.EVT_N_ACTION, self._handle_n_action)]
        server = self._ae.start_server((LOOPBACK, 0), block=False, evt_handlers=handlers)
        self.port = server.server_address[1]

    def _handle_c_store(self, event):
        dataset = dcmread(BytesIO(event.encoded_dataset()))
        status = self.get_status(dataset)
        if status == 0x0000:
            self.instances.append((event.assoc.requestor.primitive.called_ae_title, dataset))
        return status

    def _handle_n_action(self, event):
        def send_n_event_report(information):
            # If the association has closed, the node repeats its request.
            with suppress(RuntimeError):
                event.assoc.send_n_event_report(
                    information, 1, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
                )

        if self.confirms_commitment:
            threading.Timer(0.1, send_n_event_report, [deepcopy(event.action_information)]).start()
        return 0x0000, None

    def get_datasets(self, patient_id, ae_title="TPS"):
        return [dataset for title, dataset in self.instances if title == ae_title and dataset.PatientID == patient_id]

    def get_latest(self, patient_id, sop_class_uid):
        return [dataset for dataset in self.get_datasets(patient_id) if dataset.SOPClassUID == sop_class_uid][-1]

    def close(self):
        self._ae.shutdown()


class WebhookHandler(BaseHTTPRequestHandler):
    timeout = NETWORK_TIMEOUT_SECONDS

    def do_POST(self):
        alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.status == 200:
            self.server.alerts.append(alert)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


class WebhookServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((LOOPBACK, 0), WebhookHandler)
        self.alerts = []
        self.status = 200
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class Installation:
    """A directory with config.yaml and its data. Its ports are placeholders, for commands that open no socket."""

    def __init__(self, directory):
        self.directory = directory
        self.ports = {name: 12701 + index for index, name in enumerate(PORT_VARIABLES)}

    def _get_process_options(self, arguments, config):
        variables = {"TZ": "UTC", "SUDO_USER": "operator", "PACS_TOKEN": "placeholder"}
        variables |= {name: str(port) for name, port in self.ports.items()}
        command = [REGFUSE, *arguments, "--config", self.directory / config]
        return {"args": [str(argument) for argument in command], "env": os.environ | variables}

    def run_command(self, *arguments, config="config.yaml", stdin="", timeout=TIMEOUT_SECONDS):
        options = self._get_process_options(arguments, config)
        result = subprocess.run(**options, input=stdin, capture_output=True, text=True, timeout=timeout)
        assert result.returncode == 0, f"{arguments} exited with {result.returncode}: {result.stdout}{result.stderr}"
        return result.stdout

    def parse_json(self, text):
        """Parse JSON, with "{root}" in place of the installation's directory."""
        return json.loads(text.replace(str(self.directory), "{root}"))

    def run_json_command(self, *arguments, **options):
        return self.parse_json(self.run_command(*arguments, "--json", **options))

    def dump_tables(self):
        """Return the primary key columns and the rows of each table, by table name."""
        tables = {}
        with closing(sqlite3.connect(self.directory / DATABASE_PATH, timeout=30)) as connection:
            connection.row_factory = sqlite3.Row
            for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                columns = connection.execute(f"PRAGMA table_info({name})").fetchall()
                primary_key = [column["name"] for column in columns if column["pk"]]
                rows = [dict(row) for row in connection.execute(f"SELECT * FROM {name}")]
                tables[name] = {"primary_key": primary_key, "rows": rows}
        return tables

    def hash_files(self):
        """Return the SHA-256 of each file in the image directory, by relative path."""
        paths = sorted(path for path in (self.directory / "images").rglob("*") if path.is_file())
        return {str(path.relative_to(self.directory)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


class RunningNode(Installation):
    """`regfuse serve` with its peers. Use it through `run_node`."""

    def __init__(self, directory, token, stack):
        super().__init__(directory)
        self.scp = stack.enter_context(closing(StorageSCP()))
        self.webhook = stack.enter_context(closing(WebhookServer()))
        self.ports = dict(zip(PORT_VARIABLES, find_free_ports(len(PORT_VARIABLES))))
        self.ports |= {"SCP_PORT": self.scp.port, "WEBHOOK_PORT": self.webhook.server_port}
        self.api = stack.enter_context(self.create_client(headers={"Authorization": f"Bearer {token}"}))
        self._log_path = directory.with_name(f"{directory.name}.log")
        log = stack.enter_context(self._log_path.open("a"))
        options = self._get_process_options(["serve"], "config.yaml")
        self._process = subprocess.Popen(**options, stdout=log, stderr=log, start_new_session=True)
        stack.callback(self.kill)

    def create_client(self, port_variable="CONSOLE_PORT", **options):
        address = f"http://{LOOPBACK}:{self.ports[port_variable]}"
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the default CA bundle takes 0.1 s.
        return httpx.Client(
            base_url=address, trust_env=False, timeout=NETWORK_TIMEOUT_SECONDS, verify=context, **options
        )

    def is_listening(self):
        assert self._process.poll() is None, self._log_path.read_text()
        with suppress(OSError), socket.create_connection((LOOPBACK, self.ports["CONSOLE_PORT"]), 1):
            return True
        return False

    def kill(self):
        """Send SIGKILL to the node's own process group, which includes its workers."""
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(30)

    def stop(self):
        self._process.terminate()
        self._process.wait(90)

    def send_datasets(self, datasets):
        """Send `datasets` by C-STORE over one association."""
        ae = AE("SCANNER")
        ae.connection_timeout = NETWORK_TIMEOUT_SECONDS
        for sop_class_uid in {dataset.SOPClassUID for dataset in datasets}:
            ae.add_requested_context(sop_class_uid, uid.ImplicitVRLittleEndian)
        association = ae.associate(LOOPBACK, self.ports["DICOM_PORT"], ae_title="FUSION")
        assert association.is_established
        association.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        statuses = {association.send_c_store(dataset).get("Status") for dataset in datasets}
        association.release()
        assert statuses == {0x0000}

    def get_json(self, path, **parameters):
        return self.parse_json(self.api.get(path, params=parameters).raise_for_status().text)

    def post_action(self, case_id, action, **fields):
        response = self.api.post(f"/api/cases/{case_id}", json={"action": action, "comment": "reviewed", **fields})
        assert response.status_code == 200, response.text

    def wait_for_case(self, patient_id, state, after_id=0):
        """Return the patient's newest case once it has `state`, an ID above `after_id` and no report in progress."""

        def find_case():
            for case in self.get_json("/api/cases", q=patient_id)[:1]:
                if case["id"] > after_id:
                    assert case["state"] == state or case["state"] not in SETTLED_STATES, case
                    return case["state"] == state and case["report"] != "due" and case
            return None

        case = wait_until(find_case, f"a case of {patient_id} in state {state}; the log is {self._log_path}")
        return self.get_json(f"/api/cases/{case['id']}")

    @contextmanager
    def log_in(self):
        with self.create_client() as client:
            response = client.post("/login", data={"name": USER_NAME, "password": PASSWORD})
            assert response.status_code == 303, response.text
            yield client


@contextmanager
def run_node(directory, token):
    with ExitStack() as stack:
        node = RunningNode(directory, token, stack)
        wait_until(node.is_listening, "the console's port")
        yield node


def get_viewer_settings(client, case_id):
    """Return the geometry, stages and windows that the case's page gives to the viewer."""
    page = client.get(f"/cases/{case_id}").raise_for_status().text
    return json.loads(unescape(re.search(r"data-view='(.*?)'", page, re.DOTALL)[1]))


def get_slice_thumbnail(client, case_id, parameters):
    """Return a slice of the viewer as RGB values of shape (48, 48, 3)."""
    response = client.get(f"/cases/{case_id}/slice.png", params=parameters).raise_for_status()
    image = Image.open(BytesIO(response.content), formats=["PNG"])
    return np.asarray(image.convert("RGB").resize((48, 48), Image.Resampling.BOX))


def get_rigid_matrix(registration: Dataset):
    """Return the moving-to-fixed matrix of a Spatial Registration, shape (4, 4)."""
    matrix_item = registration.RegistrationSequence[1].MatrixRegistrationSequence[0].MatrixSequence[0]
    return np.array(matrix_item.FrameOfReferenceTransformationMatrix, float).reshape(4, 4)


def get_contour_points(structure_set: Dataset, roi_name):
    """Return all contour points of an ROI, shape (n, 3) in LPS mm."""
    number = next(roi.ROINumber for roi in structure_set.StructureSetROISequence if roi.ROIName == roi_name)
    roi = next(roi for roi in structure_set.ROIContourSequence if roi.ReferencedROINumber == number)
    return np.concatenate([np.array(contour.ContourData, float).reshape(-1, 3) for contour in roi.ContourSequence])


def sample_deformation(scp, patient_id):
    """Return the non-rigid part of the received displacement field at 125 points in the brain, shape (125, 3) in mm."""
    axis_mm = np.linspace(-25, 25, 5)
    points_mm = np.stack(np.meshgrid(axis_mm, axis_mm, axis_mm), -1).reshape(-1, 3)
    registration = scp.get_latest(patient_id, uid.DeformableSpatialRegistrationStorage)
    grid = registration.DeformableRegistrationSequence[1].DeformableRegistrationGridSequence[0]
    vectors_mm = np.frombuffer(grid.VectorGridData, "<f4").reshape(*grid.GridDimensions[::-1], 3)
    indices = (points_mm - np.array(grid.ImagePositionPatient, float)) / list(grid.GridResolution)
    components = [map_coordinates(vectors_mm[..., axis], indices.T[::-1], order=1) for axis in range(3)]
    rigid = np.linalg.inv(get_rigid_matrix(scp.get_latest(patient_id, uid.SpatialRegistrationStorage)))
    return points_mm + np.stack(components, -1) - (points_mm @ rigid[:3, :3].T + rigid[:3, 3])
