"""Create the upgrade fixture with the release, commit b414b5a.

    CHECKOUT/.venv/bin/python tests/upgrade/create_fixture.py CHECKOUT WORK_DIRECTORY

CHECKOUT is a clone at that commit, installed editable on Python 3.11. A second run reuses the model file and the
commissioning record in WORK_DIRECTORY/commissioned. Do not replace the committed archive to make a test pass.

The archive holds:

    config.yaml, config-load-only.yaml  every documented key, from configs/
    database/, images/                  the data of a node that was killed while it computed a case
    site.npz                            a model file from `regfuse train`
    inputs/                             DICOM files that the tests send
    snapshot.json                       what the release shows of these data, and what it sends when it resumes
"""

import argparse
import json
import lzma
import shutil
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import harness
import numpy as np
import yaml
from pydicom import dcmread, uid

import daemon
from daemon.config.schema import Config
from daemon.ledger.cases import CaseInputs
from dicom_io.headers import Header
from dicom_io.phantom import new_study, write_scan, write_ultrasound
from dicom_io.series import read_folder
from dicom_io.writing.common import SeriesLabel, new_series
from dicom_io.writing.structure_sets import write_structure_set
from pipeline.filtering import reduce
from pipeline.geometry import Grid, Volume
from pipeline.phantom.liver import LiverPhantom
from pipeline.phantom.patient import PROTOCOLS, Phantom, Protocol
from pipeline.phantom.tissues import Tissue
from pipeline.structures import Roi, outline
from tests.support.scans import as_patient, block, files, write_dose

RELEASE_COMMIT = "b414b5a"
CONFIG_DIRECTORY = Path(__file__).with_name("configs")
# The viewer's distance map of the liver has a fixed spacing, and takes 8 MB of the archive at full scale.
LIVER_SCALE = 0.55
PLACEHOLDER_FILES = ("node.crt", "node.key")


def verify_checkout(checkout):
    command = ["git", "-C", checkout, "describe", "--always", "--dirty", "--exclude=*", "--abbrev=7"]
    commit = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
    if commit != RELEASE_COMMIT or not Path(daemon.__file__).is_relative_to(checkout):
        raise SystemExit(f"Expected {RELEASE_COMMIT} in {checkout}; found {commit}, imported {daemon.__file__}")


def collect_keys(value):
    if isinstance(value, dict):
        return set(value) | collect_keys(list(value.values()))
    return set().union(*map(collect_keys, value)) if isinstance(value, list) else set()


def verify_config_coverage():
    schema = Config.model_json_schema()
    schema_keys = {key for section in (schema, *schema["$defs"].values()) for key in section["properties"]}
    configs = [yaml.safe_load(path.read_text()) for path in CONFIG_DIRECTORY.iterdir()]
    missing_keys = schema_keys - collect_keys(configs)
    assert not missing_keys, f"No config uses {missing_keys}"


def train_and_commission(directory):
    partial_directory = directory.with_suffix(".partial")
    shutil.copytree(CONFIG_DIRECTORY, partial_directory)
    # After so short a training from random weights, the node would discard the predicted field as noise.
    options = "--from shipped --phantoms 2 --augment 1 --epochs 3 --rate 2e-4 --decay --seed 3 --dropout 0.1"
    model_path = directory.with_name("site.npz")
    subprocess.run([harness.REGFUSE, "train", *options.split(), "--out", model_path], check=True, timeout=1800)
    shutil.copy(model_path, partial_directory)
    arguments = ["commission", "--route", "head", "--resolution", "quick", "--out", directory.with_name("reports")]
    harness.Installation(partial_directory).run_command(*arguments, timeout=1800)
    partial_directory.rename(directory)


def write_contours(rois, series_directory, path, series_number=90):
    label = SeriesLabel(series_number, "Contours", device="a planning system")
    write_structure_set(rois, read_folder(series_directory), label, path)


def write_head_phantom(directory):
    """Write a small head: a CT, a T2 and the mirrored T2 with a structure set each, a dose and late contours."""
    PROTOCOLS["quick"] = {"CT": Protocol((42, 60, 60), (4, 3, 3)), "T2": Protocol((28, 56, 56), (5, 3, 3))}
    phantom = Phantom(seed=1, size=0.7, resolution="quick", warp_mm=2.5)
    for name, contrast, column_step in (("ct", "CT", 1), ("mr", "T2", 1), ("mirrored", "T2", -1)):
        study = new_study("P", days_ago=0 if contrast == "CT" else 3)
        study.PatientBirthDate = "20150203"
        study.PatientSex = "F"
        study.IssuerOfPatientID = "HOSPITAL"
        volume = phantom.scan(contrast)
        write_scan(volume.with_voxels(volume.voxels[..., ::column_step]), contrast, study, directory / name)
        mask = phantom._image(phantom.tissues.voxels == Tissue.TUMOUR, contrast, 0)
        roi = Roi("GTV", outline(mask.with_voxels(mask.voxels[..., ::column_step])), kind="GTV")
        write_contours([roi], directory / name, directory / f"{name}-contours.dcm")
    write_dose(dcmread(files(directory / "ct")[0]), np.zeros(3), directory / "dose.dcm")
    grid = phantom.grid("T2")
    for index, offset_mm in enumerate(((20, 15, 10), (-22, -18, 12)), 1):
        distances_mm = np.linalg.norm(grid.points() - grid.corners().mean(0) - offset_mm, axis=-1)
        sphere = outline(phantom.scan("T2").with_voxels((16 - distances_mm).astype(np.float32)), 0.0)
        roi = Roi(f"Late {index}", sphere, kind="ORGAN")
        write_contours([roi], directory / "mr", directory / f"late-{index}.dcm", 90 + index)
    # No route accepts this series. It sets the optional header fields that the others leave at their defaults.
    attributes = {"InversionTime": 2500, "FlipAngle": 150, "SeriesDescription": "Returned [regfuse]"}
    write_scan(block(), "T2", new_study("P"), directory / "unused", **attributes)


def scale_volume(volume):
    grid = volume.grid
    return Volume(volume.voxels, Grid(grid.shape, grid.origin_mm * LIVER_SCALE, grid.steps_mm * LIVER_SCALE))


def write_liver_phantom(directory):
    phantom = LiverPhantom(seed=0)
    ct = scale_volume(reduce(phantom.ct(), 4.8))
    write_scan(ct, "CT", new_study("P", days_ago=3), directory / "liver-ct", BodyPartExamined="LIVER")
    signed_distance = scale_volume(reduce(phantom.abdomen.organs.with_voxels(-phantom.abdomen.liver), 4.8))
    roi = Roi("Liver", outline(signed_distance, 0.0), kind="ORGAN")
    write_contours([roi], directory / "liver-ct", directory / "liver-contours.dcm")
    series = new_series(new_study("P"), uid.EnhancedUSVolumeStorage, "US", SeriesLabel(1, "US", device="a scanner"))
    series.InstanceNumber = 1
    b_mode = scale_volume(phantom.view(spacing_mm=2.5).scan.echoes)
    write_ultrasound(b_mode, np.zeros(3), series, directory / "ultrasound.dcm")


class PatientFactory:
    """Copy the phantom's files under new UIDs. Equal pixel data keep the compressed archive small."""

    def __init__(self, directory):
        self._directory = directory

    def create(self, patient_id, *names):
        return as_patient(files(*(self._directory / name for name in names or ("ct", "mr"))), patient_id)

    def create_with_identity_conflict(self, patient_id):
        datasets = self.create(patient_id)
        for dataset in select_modality(datasets, "MR"):
            dataset.PatientBirthDate = "20150302"
        return datasets


def select_modality(datasets, modality):
    return [dataset for dataset in datasets if dataset.Modality == modality]


def save_inputs(datasets, directory):
    directory.mkdir(parents=True)
    for index, dataset in enumerate(datasets):
        dataset.save_as(directory / f"{index:03}.dcm")


def create_computed_cases(node, patients):
    """Create the cases that need the earlier config: deformable results on route "revised", and a short `expire`."""
    node.send_datasets(patients.create("HEAD-EXPIRED", "ct"))
    node.send_datasets(patients.create("UNUSED", "unused"))

    contoured = ("ct", "ct-contours.dcm", "mr", "mr-contours.dcm")
    datasets = patients.create("REVISED-DONE", *contoured, "dose.dcm", "late-1.dcm", "late-2.dcm")
    node.send_datasets(datasets[:-2])
    case = node.wait_for_case("REVISED-DONE", "done")
    assert case["outcome"] == "deformable", case["reason"]
    node.send_datasets(datasets[-2:-1])
    node.wait_for_case("REVISED-DONE", "done", after_id=case["id"])
    save_inputs(datasets[-1:], node.directory / "inputs/late-contours")

    for patient_id in ("REVISED-HELD", "REVISED-RELEASED"):
        node.send_datasets(patients.create(patient_id, "ct", "ct-contours.dcm", "mirrored", "mirrored-contours.dcm"))
        case = node.wait_for_case(patient_id, "held")
    node.run_command("release", case["id"], "--rigid-only", "--comment", "checked at the skull base")
    node.wait_for_case("REVISED-RELEASED", "done")

    node.send_datasets(patients.create("LIVER-HELD", "liver-ct", "liver-contours.dcm", "ultrasound.dcm"))
    node.wait_for_case("LIVER-HELD", "held")
    node.wait_for_case("HEAD-EXPIRED", "expired")


def create_ended_cases(node, patients):
    datasets = patients.create("HEAD-SUPERSEDED")
    node.send_datasets(datasets[:-1])
    case = node.wait_for_case("HEAD-SUPERSEDED", "done")
    node.send_datasets(datasets[-1:])
    harness.wait_until(lambda: node.get_json(f"/api/cases/{case['id']}")["state"] == "superseded", "supersession")
    node.wait_for_case("HEAD-SUPERSEDED", "done", after_id=case["id"])

    node.send_datasets(patients.create_with_identity_conflict("HEAD-WITHDRAWN"))
    case = node.wait_for_case("HEAD-WITHDRAWN", "held")
    node.post_action(case["id"], "release", confirm_identity=True)
    harness.wait_until(lambda: node.scp.get_datasets("HEAD-WITHDRAWN"), "the first C-STORE")
    node.wait_for_case("HEAD-WITHDRAWN", "done")
    node.run_command("withdraw", case["id"], "--comment", "wrong patient")

    node.send_datasets(patients.create("HEAD-PURGED", "ct"))
    node.wait_for_case("HEAD-PURGED", "waiting")
    node.run_command("purge", "HEAD-PURGED", "--yes")

    datasets = patients.create("HEAD-CORRUPT")
    datasets[-1].PixelData = datasets[-1].PixelData[:100]
    node.send_datasets(datasets)
    node.wait_for_case("HEAD-CORRUPT", "failed")

    node.scp.get_status = lambda dataset: 0xC000 if dataset.Modality == "DOC" else 0x0000
    node.send_datasets(patients.create("HEAD-REFUSED"))
    node.wait_for_case("HEAD-REFUSED", "failed")

    node.scp.get_status = lambda dataset: 0xA700
    node.send_datasets(patients.create("HEAD-DISCARDED"))
    case = node.wait_for_case("HEAD-DISCARDED", "sending")
    node.run_command("discard", case["id"], "--comment", "not needed")


def create_open_cases(node, patients):
    """Create the cases that a restarted node resumes, then kill the node."""
    node.webhook.status = 503
    node.scp.confirms_commitment = False
    node.scp.get_status = lambda dataset: (
        0x0000 if dataset.Modality == "REG" or len(node.scp.get_datasets("HEAD-SENDING")) < 5 else 0xA700
    )
    node.send_datasets(patients.create("HEAD-SENDING", "ct", "ct-contours.dcm", "mr", "mr-contours.dcm"))
    case = node.wait_for_case("HEAD-SENDING", "sending")

    def count_alerts():
        return sum(entry["event"] == "undeliverable" for entry in node.get_json(f"/api/cases/{case['id']}")["history"])

    harness.wait_until(lambda: count_alerts() >= 2, "an alert for each destination")

    node.send_datasets(patients.create_with_identity_conflict("HEAD-CONFLICT"))
    node.wait_for_case("HEAD-CONFLICT", "held")

    datasets = patients.create("HEAD-WAITING")
    node.send_datasets(select_modality(datasets, "CT"))
    save_inputs(select_modality(datasets, "MR"), node.directory / "inputs/missing-mr")

    # They share one association, so they become ready together.
    node.send_datasets(
        [*patients.create("HEAD-PAIR-1"), *patients.create("HEAD-PAIR-2"), *patients.create("NETWORK-1")]
    )

    def is_computing():
        is_ready = len(node.get_json("/api/cases", state="queued")) == 2
        return is_ready and any((node.directory / harness.RESULTS_PATH).glob("*/progress"))

    harness.wait_until(is_computing, "a running case and two queued cases")
    node.kill()


def record_stored_state(installation):
    tables = installation.dump_tables()
    for name in PLACEHOLDER_FILES:  # `check` only tests that they exist.
        (installation.directory / name).touch()
    config_names = sorted(path.name for path in CONFIG_DIRECTORY.iterdir())
    instances = tables["instances"]["rows"]
    cases = tables["cases"]["rows"]
    return {
        "tables": tables,
        "files": installation.hash_files(),
        "headers": {r["sop_uid"]: Header.model_validate_json(r["header"]).model_dump(mode="json") for r in instances},
        "inputs": {row["id"]: CaseInputs.model_validate_json(row["inputs"]).model_dump(mode="json") for row in cases},
        "cases": installation.run_json_command("cases"),
        "show": {row["id"]: installation.run_json_command("show", row["id"]) for row in cases},
        "audit": installation.run_json_command("audit", "--limit", 10_000),
        "check": {name: installation.run_json_command("check", config=name) for name in config_names},
        "users": installation.run_command("user", "list"),
    }


def record_viewer(client, case_id):
    settings = harness.get_viewer_settings(client, case_id)
    slices = []
    for stage in settings["stages"]:
        parameters = {"plane": "axial", "at": settings["focus"][2], "stage": stage, "mode": "fusion", "contours": True}
        for role, (level, width) in settings["windows"].items():
            parameters |= {f"{role}_level": level, f"{role}_width": width}
        thumbnail = harness.get_slice_thumbnail(client, case_id, parameters)
        slices.append({"parameters": parameters, "thumbnail": thumbnail.tolist()})
    return {"settings": settings, "slices": slices}


def record_resumed_state(node, stored):
    """Record what the release shows and sends after a restart on a copy of the data."""
    with node.log_in() as client:
        case_ids = [case["id"] for case in stored["cases"] if case["report"] == "written"]
        viewers = {case_id: record_viewer(client, case_id) for case_id in case_ids}
    status = node.get_json("/api/status")
    unused_series = [series for series in status["unused_series"] if series["patient"] == "UNUSED"]
    for patient_id in ("REVISED-HELD", "LIVER-HELD"):
        node.post_action(node.wait_for_case(patient_id, "held")["id"], "release")
        node.wait_for_case(patient_id, "done")
    node.send_datasets([dcmread(path) for path in files(node.directory / "inputs/late-contours")])
    node.wait_for_case("REVISED-DONE", "done", after_id=stored["cases"][0]["id"])
    network_case = node.wait_for_case("NETWORK-1", "done")
    deformation_mm = harness.sample_deformation(node.scp, "NETWORK-1")
    assert np.linalg.norm(deformation_mm, axis=1).mean() > 0.3, "The model's field is too small to compare"
    contours = {}
    for patient_id, roi_name in (("REVISED-HELD", "GTV"), ("REVISED-DONE", "Late 2")):
        structure_set = node.scp.get_latest(patient_id, uid.RTStructureSetStorage)
        contours[patient_id] = harness.get_contour_points(structure_set, roi_name).tolist()
    return {
        "viewers": viewers,
        "status": {"commissioned": status["commissioned"], "unused_series": unused_series},
        "contours": contours,
        "model": network_case["quality"]["model"],
        "deformation_mm": deformation_mm.tolist(),
    }


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_archive(directory):
    # The dictionary spans the whole archive, so that files repeated between cases are stored once.
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 96 * 2**20}]
    with (
        closing(lzma.LZMAFile(harness.ARCHIVE_PATH, "w", filters=filters)) as stream,
        tarfile.open(fileobj=stream, mode="w") as archive,
    ):
        for path in sorted(directory.iterdir()):
            archive.add(path, path.name, filter=remove_owner)


def create_fixture(work_directory):
    verify_config_coverage()
    work_directory.mkdir(parents=True, exist_ok=True)
    commissioned_directory = work_directory / "commissioned"
    if not commissioned_directory.exists():
        train_and_commission(commissioned_directory)
    run_directory = work_directory / "run"
    shutil.rmtree(run_directory, ignore_errors=True)
    write_head_phantom(run_directory / "phantom")
    write_liver_phantom(run_directory / "phantom")
    patients = PatientFactory(run_directory / "phantom")

    directory = shutil.copytree(commissioned_directory, run_directory / "fixture")
    shutil.copytree(CONFIG_DIRECTORY, directory, dirs_exist_ok=True)
    installation = harness.Installation(directory)
    installation.run_command("user", "password", harness.USER_NAME, "--stdin", stdin=harness.PASSWORD)
    token = installation.run_command("user", "token", "integration").strip()

    config_path = directory / "config.yaml"
    config = config_path.read_text()
    earlier_config = config.replace("deformable: none", "deformable: iterative").replace("expire: 36500d", "expire: 9s")
    config_path.write_text(earlier_config)
    with harness.run_node(directory, token) as node:
        create_computed_cases(node, patients)
        node.stop()
    config_path.write_text(config)
    with harness.run_node(directory, token) as node:
        create_ended_cases(node, patients)
        create_open_cases(node, patients)
    for path in (directory / "images/cache").iterdir():  # The node empties the cache at each start.
        path.unlink()

    # Reading a copy keeps the write-ahead log that the kill left in the fixture.
    copy_directory = shutil.copytree(directory, run_directory / "copy")
    snapshot = record_stored_state(harness.Installation(copy_directory))
    with harness.run_node(copy_directory, token) as node:
        snapshot |= record_resumed_state(node, snapshot)
    (directory / "snapshot.json").write_text(json.dumps(snapshot | {"token": token}))
    write_archive(directory)
    for case in reversed(snapshot["cases"]):
        print(case["id"], case["patient"], case["state"], case["reason"], sep="\t")
    print(f"Wrote {harness.ARCHIVE_PATH.stat().st_size:,} bytes to {harness.ARCHIVE_PATH}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("work_directory", type=Path)
    command_line = parser.parse_args()
    verify_checkout(command_line.checkout.resolve())
    create_fixture(command_line.work_directory.resolve())
