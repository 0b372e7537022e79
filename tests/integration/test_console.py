"""The console of a real node, through a browser and through its API.

The tests share the node. Each has its own patient and its own browser, and looks only at that patient's case.
"""

import re
from io import BytesIO
from itertools import pairwise

import httpx
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from daemon.domain.job import TRANSFORM_FILE
from daemon.reporting.transform_files import load_transform
from daemon.tools.mock_peers import LOOPBACK_HOST, MockTps, find_free_port, send_instances
from tests.support.browser import log_in, start_chromium
from tests.support.config import create_config_values
from tests.support.dicom_files import copy_as_patient, list_dicom_files
from tests.support.node_process import NodeProcess
from tests.support.results import assert_correct_results, extract_pdf_text, filter_by_sop_class
from tests.support.series_factory import SeriesFactory
from tests.support.waiting import wait_until

# Pages must show this as text.
MARKUP = "<script>alert(1)</script>"
PASSWORD = "correct horse battery"
PAGE_TIMEOUT_SECONDS = 30


@pytest.fixture(scope="module")
def tps(tmp_path_factory):
    with MockTps(tmp_path_factory.mktemp("tps")) as tps:
        yield tps


@pytest.fixture(scope="module")
def node(tmp_path_factory, tps):
    config_values = create_config_values(tps.port) | {"console": {"port": find_free_port()}}
    config_values["routes"][0]["review"] = "required"
    with NodeProcess(tmp_path_factory.mktemp("node"), config_values) as node:
        assert node.run_command("user", "password", "physicist", "--stdin", input=PASSWORD + "\r\n").returncode == 0
        yield node


@pytest.fixture
def console_url(node):
    return f"http://{LOOPBACK_HOST}:{node.config_values['console']['port']}"


@pytest.fixture
def browser(console_url):
    with start_chromium() as browser:
        log_in(browser, console_url, "physicist", PASSWORD)
        yield browser


@pytest.fixture
def client(console_url):
    with httpx.Client(base_url=console_url, trust_env=False, timeout=60) as client:
        yield client


def create_held_case(node, datasets):
    send_instances(datasets, node.port)
    case = node.wait_for_case(datasets[0].PatientID, "held")
    wait_until(lambda: not node.database.cases.get_case(case.id).is_report_due)
    return node.database.cases.get_case(case.id)


def read_received(tps, patient_id):
    datasets = map(dcmread, list(tps.received_paths))
    return [dataset for dataset in datasets if dataset.PatientID == patient_id]


def load_displacements(node, case):
    return load_transform(node.database.results_directory / case.directory_name / TRANSFORM_FILE).displacements_mm


def get_page_text(browser):
    return browser.execute_script("return document.body.innerText")


def wait_for_text(browser, text):
    wait_until(lambda: text in get_page_text(browser), PAGE_TIMEOUT_SECONDS)


def submit_action(browser, button_label, comment="reviewed"):
    """Click an action button, and wait until the next page has loaded."""
    comment_input = browser.find_element("name", "comment")
    comment_input.clear()
    comment_input.send_keys(comment)
    browser.execute_script("window.isPreviousPage = true")
    browser.find_element("xpath", f"//button[.='{button_label}']").click()
    is_loaded_script = "return !window.isPreviousPage && document.readyState == 'complete'"
    wait_until(lambda: browser.execute_script(is_loaded_script), PAGE_TIMEOUT_SECONDS)


def capture_axial_slice(browser, expected_caption):
    caption = browser.find_element("css selector", "#axial output")
    wait_until(lambda: expected_caption in caption.text, PAGE_TIMEOUT_SECONDS)
    png = browser.find_element("css selector", "#axial img").screenshot_as_png
    return np.asarray(Image.open(BytesIO(png)), int)


def assert_viewer_responds_to_keys(browser):
    images = [capture_axial_slice(browser, "deformable")]
    z_mm = int(re.search(r"z = (-?\d+)", get_page_text(browser))[1])
    for key, expected_caption in ((Keys.PAGE_UP, f"z = {z_mm + 10} "), ("1", "unregistered"), ("2", "rigid")):
        ActionChains(browser).send_keys(key).perform()
        images.append(capture_axial_slice(browser, expected_caption))
    assert all(np.abs(previous - current).mean() > 3 for previous, current in pairwise(images))


def test_a_held_case_is_found_viewed_released_and_resent(node, tps, browser, console_url, phantom_directory, tmp_path):
    sent = copy_as_patient(list_dicom_files(phantom_directory), "REVIEW1")
    for dataset in sent:
        dataset.PatientName = MARKUP
        dataset.SeriesDescription = MARKUP
    browser.get(f"{console_url}/?q=script+review1&state=held")
    assert "No cases" in get_page_text(browser)
    case = create_held_case(node, sent)
    wait_for_text(browser, MARKUP)  # without a reload
    assert read_received(tps, "REVIEW1") == []

    browser.find_element("css selector", "td a").click()
    assert_viewer_responds_to_keys(browser)
    assert get_page_text(browser).count(MARKUP) >= 5
    assert browser.get_log("browser") == []

    browser.find_element("name", "comment").send_keys("Enter must not release\n")
    assert node.database.cases.get_case(case.id).state == "held"
    reviewed_displacements = load_displacements(node, case)
    submit_action(browser, "Release all", "skull and ventricles agree")
    delivered_case = node.wait_for_case("REVIEW1", "done")
    received = read_received(tps, "REVIEW1")
    assert_correct_results(received, sent[0], next(dataset for dataset in sent if dataset.Modality == "MR"))
    assert np.array_equal(load_displacements(node, delivered_case), reviewed_displacements)
    report_path = tmp_path / "report.pdf"
    report_path.write_bytes(filter_by_sop_class(received, uid.EncapsulatedPDFStorage)[0].EncapsulatedDocument)
    report_text = extract_pdf_text(report_path)
    for expected_text in (MARKUP, "PASSED", "by physicist: «skull and"):
        assert expected_text in report_text

    wait_for_text(browser, "Send again")
    submit_action(browser, "Send again")
    wait_until(lambda: len(read_received(tps, "REVIEW1")) == 2 * len(received))
    all_uids = {dataset.SOPInstanceUID for dataset in read_received(tps, "REVIEW1")}
    assert all_uids == {dataset.SOPInstanceUID for dataset in received}


def test_an_ambiguous_case_with_an_identity_conflict_needs_a_selection_and_a_confirmation(
    node, browser, console_url, tmp_path
):
    factory = SeriesFactory(tmp_path, "AMBIGUOUS2")
    ct_directory = factory.write_series("CT")
    mr_directories = [factory.write_series("T2", PatientName=MARKUP) for _ in range(2)]
    case = create_held_case(node, [dcmread(path) for path in list_dicom_files(ct_directory, *mr_directories)])
    browser.get(f"{console_url}/cases/{case.id}")
    submit_action(browser, "Register the chosen series")
    assert "identity conflict" in browser.find_element("css selector", ".message.error").text

    browser.find_element("link text", "Back").click()
    selected_uid = dcmread(list_dicom_files(mr_directories[1])[0]).SeriesInstanceUID
    Select(browser.find_element("name", "moving")).select_by_value(selected_uid)
    browser.find_element("name", "confirm_identity").click()
    submit_action(browser, "Register the chosen series")
    failed_case = node.wait_for_case("AMBIGUOUS2", "failed")  # the images are noise
    assert failed_case.inputs.series_uids["moving"] == selected_uid
    events = [(entry.actor, entry.event) for entry in node.database.audit.list_entries(case.id)]
    assert ("physicist", "paired") in events


def test_the_node_page_lists_unused_series_and_rejections_and_verifies_a_peer(node, browser, console_url, tmp_path):
    directory = SeriesFactory(tmp_path, "UNUSED3").write_series("T2", ScanningSequence="EP", PatientName=MARKUP)
    paths = list_dicom_files(directory)
    send_instances(paths, node.port)
    send_instances(paths[:1], node.port, calling_ae_title="<b>X</b>")
    browser.get(f"{console_url}/node")
    for expected_text in (f"{MARKUP}\nUNUSED3", "echo-planar", '"<b>X</b>" at', "GB free"):
        wait_for_text(browser, expected_text)
    browser.find_element("xpath", "//button[.='C-ECHO']").click()
    assert browser.find_element("css selector", ".message").text == "tps: verification succeeded"


def test_the_api_releases_the_rigid_result_of_the_reviewed_revision(node, tps, client, phantom_directory):
    case = create_held_case(node, copy_as_patient(list_dicom_files(phantom_directory), "API4"))
    token = node.run_command("user", "token", "script").stdout.strip()
    client.headers["Authorization"] = f"Bearer {token}"
    (summary,) = client.get("/api/cases", params={"q": "given surnameapi4"}).json()
    assert summary["id"] == case.id
    assert summary["patient"] == "API4"
    case_url = f"/api/cases/{case.id}"
    assert client.get(f"{case_url}/report.pdf").content.startswith(b"%PDF")

    action = {"action": "release-rigid", "comment": "Surname is fine", "revision": summary["revision"]}
    assert client.post(case_url, json=action | {"comment": " "}).status_code == 422
    assert client.post(case_url, json=action | {"revision": "other"}).status_code == 409
    assert client.post(case_url, json=action).status_code == 200
    assert node.wait_for_case("API4", "done").outcome == "rigid"
    received = read_received(tps, "API4")
    assert received
    assert all(re.match("RIGID .* RELEASED", dataset.SeriesDescription) for dataset in received)
    assert not re.search("Surname|API4|script>|fault", node.log)

    node.run_command("user", "remove", "script")
    assert client.get("/api/status").status_code == 401
