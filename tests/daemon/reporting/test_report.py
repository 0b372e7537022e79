"""The first page of the report, as a PDF reader extracts it."""

import subprocess

import pytest

from daemon.domain.quality_record import QualityRecord
from daemon.reporting.pdf_page import write_pdf
from daemon.reporting.report import create_report_pages
from dicom_io.readers.headers import Patient
from pipeline.head.checks import HEAD_CHECKS
from pipeline.quality.checks import CheckResult
from tests.support.requirements import find_program, skip_if_missing
from tests.support.results import extract_pdf_text

pytestmark = pytest.mark.integration
PASSED_CHECK = CheckResult(
    key="min_jacobian", value=0.9, tolerance=0.6, stage="deformable", failure_message="", passed=True
)


def render_report(directory, patient_name="A^B", **fields):
    record = QualityRecord(**{"verdict": "passed", "reason": "all checks passed", "checks": [PASSED_CHECK]} | fields)
    pages = create_report_pages(record, HEAD_CHECKS, [], Patient(id="1", name=patient_name), None)
    write_pdf(pages, directory / "report.pdf")
    return extract_pdf_text(directory / "report.pdf")


@pytest.mark.parametrize(
    "name", ["山田^太郎", "홍^길동", "Иванов^Пётр", "Nguyễn^Đức", "สมชาย", "שרון", "$a_{$", "\\frac"]
)
def test_a_name_in_any_script_is_printed_literally(tmp_path, name):
    fonts = subprocess.run([find_program("fc-list")], capture_output=True, text=True, timeout=60).stdout
    if not ("NotoSansCJK" in fonts and "NotoSansThai" in fonts):
        skip_if_missing("the Noto fonts")
    text = render_report(tmp_path, name)
    assert all(part in text for part in name.split("^")), text


def test_a_character_without_a_font_is_printed_as_its_code_point(tmp_path):
    assert "A[U+10FFFD]B" in render_report(tmp_path, "A\U0010fffdB")


def test_a_failed_check_is_never_among_the_rows_that_do_not_fit(tmp_path):
    checks = [PASSED_CHECK] * 200 + [PASSED_CHECK.model_copy(update={"value": 0.123, "passed": False})]
    text = render_report(tmp_path, checks=checks, notes=["a long note " * 30] * 99, reason="text " * 999)
    for expected in ("0.123", "FAILED", "more, in the console", "a long note", "Signature"):
        assert expected in text
