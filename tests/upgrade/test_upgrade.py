"""The current code opens, shows and resumes the data that release b414b5a stored.

`create_fixture.py` describes the archive. The tests share one node, and each changes only its own patients' cases.
"""

import hashlib
import json
import tarfile

import numpy as np
import pytest
from pydicom import dcmread, uid
from scipy.spatial import KDTree

# The only internal names in use: the parsers of the JSON in instances.header and cases.inputs.
from daemon.ledger.cases import CaseInputs
from dicom_io.headers import Header
from tests.support.processes import certificate as create_certificate
from tests.upgrade import harness

ALL_STATES = {"waiting", "queued", "running", "sending", "done", "held", "failed"}
ALL_STATES |= {"superseded", "expired", "discarded", "withdrawn"}
# Cases in these states change neither at a restart nor through a test.
TERMINAL_STATES = ("done", "superseded", "expired", "discarded", "withdrawn")
JSON_COLUMNS = {"tags", "senders", "header", "inputs", "figures", "record"}
CONTOUR_TOLERANCE_MM = 0.2
# Of the root mean square of the release's field. The network's input depends on the rigid registration.
FIELD_TOLERANCE_FRACTION = 0.1
PIXEL_TOLERANCE = 1.0


def find_differences(expected, actual, path):
    """Yield a message for each value of `expected` that `actual` lacks or changes. Further keys are allowed."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from find_differences(value, actual[key], f"{path}.{key}")
            else:
                yield f"{path}.{key} is missing; expected {value!r:.200}"
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, value in enumerate(expected):
            yield from find_differences(value, actual[index], f"{path}[{index}]")
    elif expected != actual:
        yield f"{path} is {actual!r:.200}; expected {expected!r:.200}"


def assert_preserved(expected, actual, path):
    assert expected, f"The snapshot has no value for {path}"
    differences = list(find_differences(expected, actual, path))
    assert not differences, "\n".join([f"{len(differences)} differences:", *differences[:20]])


def index_rows(rows, key_columns):
    """Index table rows by `key_columns`, with their JSON columns parsed."""
    return {
        tuple(row.get(column) for column in key_columns): {
            column: json.loads(value) if column in JSON_COLUMNS and value else value for column, value in row.items()
        }
        for row in rows
    }


def index_audit_entries(entries):
    """Index entries by position, oldest first, so that the comparison allows later ones."""
    return dict(enumerate(entries))


def assert_case_preserved(expected, actual):
    """Compare the details of a case. Its history may have further entries."""
    indexed = [case | {"history": index_audit_entries(case["history"])} for case in (expected, actual)]
    assert_preserved(*indexed, f"case {expected['id']}")


def get_stored_case(snapshot, patient_id):
    """Return what the release showed of the patient's first case."""
    cases = [case for case in snapshot["show"].values() if case["patient"] == patient_id]
    return min(cases, key=lambda case: case["id"])


def get_stored_deliveries(snapshot, case_id, destination, state):
    rows = snapshot["tables"]["deliveries"]["rows"]
    return [row for row in rows if (row["case_id"], row["destination"], row["state"]) == (case_id, destination, state)]


def read_inputs(node, name):
    return [dcmread(path) for path in sorted((node.directory / "inputs" / name).iterdir())]


def assert_viewer_preserved(client, snapshot, case_id):
    expected = snapshot["viewers"][str(case_id)]
    assert_preserved(expected["settings"], harness.get_viewer_settings(client, case_id), f"viewer of case {case_id}")
    for expected_slice in expected["slices"]:
        thumbnail = harness.get_slice_thumbnail(client, case_id, expected_slice["parameters"])
        assert thumbnail.std() > 10, f"The slice of case {case_id} is blank"
        mean_difference = np.abs(thumbnail - np.array(expected_slice["thumbnail"])).mean()
        assert mean_difference < PIXEL_TOLERANCE, (case_id, expected_slice["parameters"])


def assert_report_preserved(response, snapshot, case_id):
    path = snapshot["show"][str(case_id)]["folder"].removeprefix("{root}/") + "/report.pdf"
    assert hashlib.sha256(response.raise_for_status().content).hexdigest() == snapshot["files"][path]


def assert_contours_match_release(node, snapshot, patient_id, roi_name):
    points_mm = harness.get_contour_points(node.scp.get_latest(patient_id, uid.RTStructureSetStorage), roi_name)
    expected_mm = np.array(snapshot["contours"][patient_id])
    assert KDTree(expected_mm).query(points_mm)[0].mean() < CONTOUR_TOLERANCE_MM
    assert KDTree(points_mm).query(expected_mm)[0].mean() < CONTOUR_TOLERANCE_MM


def assert_delivered_unchanged(datasets, deliveries, archive_directory):
    """Check that `datasets` are the stored files of `deliveries`, element for element."""
    assert deliveries
    stored = {row["sop_uid"]: dcmread(archive_directory / harness.RESULTS_PATH / row["path"]) for row in deliveries}
    assert {dataset.SOPInstanceUID: dataset for dataset in datasets} == stored


def extract_archive(tmp_path_factory, name):
    directory = tmp_path_factory.mktemp(name)
    with tarfile.open(harness.ARCHIVE_PATH) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    """The archive's files, which no command opens."""
    return extract_archive(tmp_path_factory, "archive")


@pytest.fixture(scope="module")
def snapshot(archive_directory):
    return json.loads((archive_directory / "snapshot.json").read_text())


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    """A copy that a command of the current code has opened, and on which no node runs."""
    installation = harness.Installation(extract_archive(tmp_path_factory, "migrated"))
    installation.run_command("cases")
    return installation


@pytest.fixture(scope="module")
def node(tmp_path_factory, snapshot):
    """A node whose start is the first access of the current code to its copy."""
    with harness.run_node(extract_archive(tmp_path_factory, "node"), snapshot["token"]) as running_node:
        yield running_node


@pytest.fixture(scope="module")
def console(node):
    with node.log_in() as client:
        yield client


# First in the file, so that the node's workers warm up during the tests that need no node.
def test_only_the_stored_credentials_are_accepted(node, console):
    assert "REVISED-DONE" in console.get("/").raise_for_status().text
    assert node.api.get("/api/cases").status_code == 200
    with node.create_client() as client:
        assert client.get("/api/cases", headers={"Authorization": "Bearer incorrect"}).status_code == 401
        assert client.post("/login", data={"name": harness.USER_NAME, "password": "incorrect"}).is_client_error


def test_case_list_shows_every_state_as_the_release_did(migrated, snapshot):
    cases = migrated.run_json_command("cases")
    assert_preserved(snapshot["cases"], cases, "cases")
    assert {case["state"] for case in cases} == ALL_STATES


def test_every_column_of_every_row_is_preserved(migrated, snapshot):
    tables = migrated.dump_tables()
    for name, table in snapshot["tables"].items():
        key_columns = table["primary_key"] or list(table["rows"][0])
        expected = index_rows(table["rows"], key_columns)
        assert_preserved(expected, index_rows(tables[name]["rows"], key_columns), name)


def test_every_file_is_preserved(migrated, snapshot):
    assert_preserved(snapshot["files"], migrated.hash_files(), "files")


@pytest.mark.parametrize(
    ("table", "key_column", "json_column", "parser", "snapshot_key"),
    [("instances", "sop_uid", "header", Header, "headers"), ("cases", "id", "inputs", CaseInputs, "inputs")],
    ids=["instances.header", "cases.inputs"],
)
def test_stored_json_parses_to_the_same_values(
    migrated, snapshot, table, key_column, json_column, parser, snapshot_key
):
    parsed = {
        str(row[key_column]): parser.model_validate_json(row[json_column]).model_dump(mode="json", by_alias=True)
        for row in migrated.dump_tables()[table]["rows"]
    }
    assert_preserved(snapshot[snapshot_key], parsed, f"{table}.{json_column}")


def test_show_prints_every_field_of_the_cases_that_can_change(migrated, snapshot):
    """The terminal cases are compared through the API, which saves a process start for each."""
    stored_cases = [case for case in snapshot["show"].values() if case["state"] not in TERMINAL_STATES]
    assert stored_cases
    for expected in stored_cases:
        assert_case_preserved(expected, migrated.run_json_command("show", expected["id"]))


def test_audit_trail_is_preserved(migrated, snapshot):
    entries = migrated.run_json_command("audit", "--limit", 10_000)
    assert_preserved(index_audit_entries(snapshot["audit"]), index_audit_entries(entries), "audit")


def test_users_are_listed(migrated, snapshot):
    rows = [line.split()[:3] for line in migrated.run_command("user", "list").splitlines()]
    assert rows == [line.split() for line in snapshot["users"].splitlines()]


@pytest.mark.parametrize("name", ["config.yaml", "config-load-only.yaml"])
def test_config_loads_with_the_same_values(migrated, snapshot, name):
    if name == "config-load-only.yaml":
        create_certificate(migrated.directory, "node")
    assert_preserved(snapshot["check"][name], migrated.run_json_command("check", config=name), name)


def test_restart_leaves_terminal_cases_unchanged(node, snapshot):
    node.wait_for_case("HEAD-SENDING", "done")
    for expected in snapshot["show"].values():
        if expected["state"] in TERMINAL_STATES or expected["patient"] == "HEAD-CORRUPT":
            assert_case_preserved(expected, node.get_json(f"/api/cases/{expected['id']}"))
    for patient_id in ("HEAD-SUPERSEDED", "HEAD-WITHDRAWN", "HEAD-DISCARDED", "REVISED-RELEASED"):
        assert not node.scp.get_datasets(patient_id)


def test_status_shows_the_commissioning_date_and_the_unused_series(node, snapshot):
    status = node.get_json("/api/status")
    status["unused_series"] = [series for series in status["unused_series"] if series["patient"] == "UNUSED"]
    assert_preserved(snapshot["status"], status, "status")


def test_console_has_a_page_for_every_case(console, snapshot):
    for case in snapshot["cases"]:
        assert case["patient"] in console.get(f"/cases/{case['id']}").raise_for_status().text


def test_viewer_and_report_of_terminal_cases(node, console, snapshot):
    cases = [case for case in snapshot["cases"] if case["state"] in TERMINAL_STATES and case["report"] == "written"]
    assert cases
    for case in cases:
        assert_viewer_preserved(console, snapshot, case["id"])
        assert_report_preserved(node.api.get(f"/api/cases/{case['id']}/report.pdf"), snapshot, case["id"])


def test_unsent_objects_are_delivered_under_their_stored_uids(node, snapshot, archive_directory):
    case_id = get_stored_case(snapshot, "HEAD-SENDING")["id"]
    assert get_stored_deliveries(snapshot, case_id, "tps", "sent")
    assert get_stored_deliveries(snapshot, case_id, "archive", "uncommitted")
    case = node.wait_for_case("HEAD-SENDING", "done")
    pending = get_stored_deliveries(snapshot, case_id, "tps", "pending")
    assert_delivered_unchanged(node.scp.get_datasets("HEAD-SENDING"), pending, archive_directory)
    assert case["id"] == case_id
    assert case["destinations"]["archive"] == {"committed": 1}


def test_retry_sends_the_refused_object(node, snapshot, archive_directory):
    case_id = get_stored_case(snapshot, "HEAD-REFUSED")["id"]
    node.post_action(case_id, "retry")
    node.wait_for_case("HEAD-REFUSED", "done")
    refused = get_stored_deliveries(snapshot, case_id, "tps", "refused")
    assert_delivered_unchanged(node.scp.get_datasets("HEAD-REFUSED"), refused, archive_directory)


def test_unposted_alerts_reach_the_webhook(node, snapshot):
    expected_ids = [row["id"] for row in snapshot["tables"]["audit"]["rows"] if row["to_post"]]
    assert expected_ids
    harness.wait_until(lambda: len(node.webhook.alerts) >= len(expected_ids), f"alerts {expected_ids}")
    assert [alert["id"] for alert in node.webhook.alerts[: len(expected_ids)]] == expected_ids


@pytest.mark.parametrize("patient_id", ["REVISED-HELD", "LIVER-HELD"])
def test_held_case_is_shown_and_released_with_its_stored_transform(node, console, snapshot, patient_id):
    stored = get_stored_case(snapshot, patient_id)
    assert_case_preserved(stored, node.get_json(f"/api/cases/{stored['id']}"))
    assert_viewer_preserved(console, snapshot, stored["id"])
    assert_report_preserved(console.get(f"/cases/{stored['id']}/report.pdf"), snapshot, stored["id"])
    assert not node.scp.get_datasets(patient_id)

    node.post_action(stored["id"], "release", revision=stored["revision"])
    assert node.wait_for_case(patient_id, "done")["id"] == stored["id"]
    matrix = harness.get_rigid_matrix(node.scp.get_latest(patient_id, uid.SpatialRegistrationStorage))
    np.testing.assert_allclose(np.linalg.inv(matrix), stored["quality"]["rigid"]["fixed_to_moving_matrix"], atol=1e-5)
    if patient_id == "REVISED-HELD":
        assert_contours_match_release(node, snapshot, patient_id, "GTV")


def test_late_contours_are_mapped_through_the_stored_transform(node, snapshot):
    node.send_datasets(read_inputs(node, "late-contours"))
    case = node.wait_for_case("REVISED-DONE", "done", after_id=snapshot["cases"][0]["id"])
    assert case["version"] == 3
    assert case["outcome"] == "deformable"
    assert_contours_match_release(node, snapshot, "REVISED-DONE", "Late 2")


@pytest.mark.parametrize("state", ["running", "queued"])
def test_interrupted_and_queued_cases_finish_with_the_commissioned_settings(node, snapshot, state):
    stored = next(case for case in snapshot["cases"] if case["state"] == state and case["route"] == "head")
    case = node.wait_for_case(stored["patient"], "done")
    assert case["id"] == stored["id"]
    assert case["outcome"] == "deformable"
    assert {dataset.Modality for dataset in node.scp.get_datasets(stored["patient"])} >= {"REG", "DOC"}
    commissioning = case["quality"]["commissioning"]
    assert commissioning["date"] == snapshot["status"]["commissioned"]["head"]
    stored_settings = json.loads(snapshot["tables"]["commissionings"]["rows"][0]["record"])["settings"]
    assert not [text for text in commissioning["differences"] if text.split()[0] in stored_settings]


def test_waiting_case_finishes_when_its_mr_arrives(node, snapshot):
    node.send_datasets(read_inputs(node, "missing-mr"))
    case = node.wait_for_case("HEAD-WAITING", "done")
    assert case["id"] == get_stored_case(snapshot, "HEAD-WAITING")["id"]


def test_identity_conflict_is_still_held_until_it_is_confirmed(node, snapshot):
    case_id = get_stored_case(snapshot, "HEAD-CONFLICT")["id"]
    response = node.api.post(f"/api/cases/{case_id}", json={"action": "release", "comment": "not confirmed"})
    assert response.status_code == 409
    node.post_action(case_id, "release", confirm_identity=True)
    harness.wait_until(lambda: node.get_json(f"/api/cases/{case_id}")["state"] != "held", f"case {case_id} to start")
    assert node.wait_for_case("HEAD-CONFLICT", "done")["id"] == case_id


def test_model_file_predicts_the_same_displacement_field(node, snapshot):
    case = node.wait_for_case("NETWORK-1", "done")
    assert case["quality"]["model"] == snapshot["model"]
    expected_mm = np.array(snapshot["deformation_mm"])
    error_mm = harness.sample_deformation(node.scp, "NETWORK-1") - expected_mm
    assert np.linalg.norm(error_mm) < FIELD_TOLERANCE_FRACTION * np.linalg.norm(expected_mm)
