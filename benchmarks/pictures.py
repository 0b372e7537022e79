"""Create the manual's screenshots: the report and the console for a passed, a rigid-only, a held and a liver case."""

import argparse
import subprocess
import time
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from selenium.webdriver import ActionChains

from daemon.domain.job import REPORT_FILE
from daemon.tools.loopback import start_loopback_environment
from daemon.tools.mock_peers import find_free_port
from daemon.workflows.registry import get_workflow
from dicom_io.writers.phantom import write_head_phantom, write_liver_phantom
from pipeline.head.phantom.patient import HeadPhantom
from pipeline.liver.phantom.patient import LiverPhantom
from tests.support.browser import log_in, start_chromium
from tests.support.dicom_files import list_dicom_files, modify_files
from tests.support.waiting import wait_until

_USER_NAME = "physicist"
_PASSWORD = "for the screenshots"
_JPEG_QUALITY = 85
_REPORT_DPI = 85
_WINDOW_WIDTH = 1400
_RENDER_SECONDS = 1.5
# The viewer's keyboard shortcuts to press before the screenshot of a case.
_KEYS_BY_CASE_NAME = {"passed": "fd", "liver": "b"}


def _create_route_values(body_part, workflow_name, moving_modality):
    return {
        "name": body_part,
        "workflow": workflow_name,
        "inputs": {
            "fixed": {"modality": "CT", "body_part": body_part},
            "moving": {"modality": moving_modality},
            "contours": {},
        },
        "quiet": "1s",
        "send": {"tps": get_workflow(workflow_name).default_outputs},
    }


def _mirror_pixels(image):
    image.PixelData = image.pixel_array[:, ::-1].tobytes()


def _write_cases(directory):
    write_head_phantom(HeadPhantom(1), directory / "passed", ["T2"])
    write_head_phantom(replace(HeadPhantom(2), warp_mm=5.4), directory / "rigid-only", ["T1"])
    write_head_phantom(HeadPhantom(3), directory / "held", ["T2"])
    modify_files(list_dicom_files(directory / "held" / "t2"), _mirror_pixels)
    liver = LiverPhantom(1)
    write_liver_phantom(liver, [liver.simulate_view()], directory / "liver", "PHANTOM-LIVER")
    return sorted(directory.iterdir())


def _save_report_image(pdf_path, output_path):
    """Save the pages of a PDF side by side as one image."""
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        subprocess.run(["pdftoppm", "-r", str(_REPORT_DPI), "-png", pdf_path, directory / "page"], check=True)
        pages = [Image.open(path) for path in sorted(directory.iterdir())]
        image = Image.new("RGB", (sum(page.width for page in pages), pages[0].height))
        for index, page in enumerate(pages):
            image.paste(page, (index * page.width, 0))
    image.save(output_path, quality=_JPEG_QUALITY)


def _save_screenshot(browser, url, output_path, window_height, keys=""):
    browser.set_window_size(_WINDOW_WIDTH, window_height)
    browser.get(url)
    ActionChains(browser).send_keys(keys).perform()
    time.sleep(_RENDER_SECONDS)
    screenshot = Image.open(BytesIO(browser.get_screenshot_as_png()))
    screenshot.convert("RGB").save(output_path, quality=_JPEG_QUALITY)


def _wait_for_report(database, case):
    wait_until(lambda: not database.cases.get_case(case.id).is_report_due)
    return database.results_directory / case.directory_name / REPORT_FILE


def create_screenshots(output_directory):
    """Run the cases through a node, and write the images as JPEG files."""
    output_directory.mkdir(parents=True, exist_ok=True)
    routes = [_create_route_values("head", "head", "MR"), _create_route_values("liver", "liver-ultrasound", "US")]
    config_sections = {"console": {"port": find_free_port()}}
    with (
        TemporaryDirectory() as work_name,
        start_loopback_environment(routes, Path(work_name, "received"), config_sections=config_sections) as environment,
        start_chromium() as browser,
    ):
        database = environment.node.context.database
        url = environment.node.context.config.console.url
        database.users.set_password(_USER_NAME, _PASSWORD, "benchmark")
        log_in(browser, url, _USER_NAME, _PASSWORD)
        for case_directory in _write_cases(Path(work_name, "cases")):
            name = case_directory.name
            case, _ = environment.run_case(list_dicom_files(case_directory))
            print(f"{name}: {case.reason}")
            _save_report_image(_wait_for_report(database, case), output_directory / f"report-{name}.jpg")
            keys = _KEYS_BY_CASE_NAME.get(name, "")
            case_url = f"{url}/cases/{case.id}"
            _save_screenshot(browser, case_url, output_directory / f"case-{name}.jpg", window_height=1300, keys=keys)
        _save_screenshot(browser, f"{url}/", output_directory / "cases.jpg", window_height=620)
        _save_screenshot(browser, f"{url}/node", output_directory / "node.jpg", window_height=760)


def main():
    """Create the screenshots from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    create_screenshots(parser.parse_args().output_directory)


if __name__ == "__main__":
    main()
