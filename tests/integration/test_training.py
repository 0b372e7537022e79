"""`regfuse train` and `regfuse sweep` for the head networks."""

import csv
import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import yaml
from pydicom import dcmread

from dicom_io.writers.phantom import write_head_phantom
from pipeline.head.registration import register_head
from pipeline.learning.enums import Task
from pipeline.learning.model_file import get_shipped_model_path, load_model
from tests.support.config import create_config_values
from tests.support.dicom_files import list_dicom_files
from tests.support.node_process import REGFUSE_EXECUTABLE, run_regfuse
from tests.support.phantoms import STANDARD_PHANTOM, get_phantom_pyramid
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    for seed in (11, 12, 13):
        write_head_phantom(replace(STANDARD_PHANTOM, seed=seed), directory / str(seed), ["T2"])
    return directory


def run_route(phantom_directory, directory, **route_values):
    """Run `regfuse run` with one modified route. The results are in `directory / "out"`."""
    config_values = create_config_values(1, ["deformable_registration"])
    config_values["routes"][0] |= route_values
    config_path = directory / "config.yaml"
    config_path.write_text(yaml.safe_dump(config_values))
    return run_regfuse("run", phantom_directory, "--out", directory / "out", "--config", config_path)


def compute_tre_ratio(model):
    """Compute the target registration error with `model`, relative to the rigid one, on an unseen phantom."""
    # Imported here, so that collecting this file does not import TensorFlow.
    from pipeline.head.network_predictor import DisplacementPredictor

    fixed = get_phantom_pyramid(STANDARD_PHANTOM, "CT")
    moving = get_phantom_pyramid(STANDARD_PHANTOM, "T2")
    result = register_head(fixed, moving, predictor=DisplacementPredictor(model), iterative=False)
    rigid_tre_mm = STANDARD_PHANTOM.compute_mean_tre_mm(result.rigid, "T2")
    return STANDARD_PHANTOM.compute_mean_tre_mm(result.deformable, "T2") / rigid_tre_mm


@pytest.mark.timeout(1000)  # about 8 minutes beside a second test process
def test_training_resumes_after_a_kill_and_improves_an_unseen_phantom(cohort_directory, phantom_directory, tmp_path):
    model_path = tmp_path / "model.npz"
    checkpoint_path = tmp_path / "model.npz.work/checkpoint.npz"
    options = "--epochs 20 --rate 1e-3 --lambda 20 --augment 12 --decay"
    arguments = ["train", cohort_directory, "--out", model_path, *options.split()]
    with subprocess.Popen(
        [REGFUSE_EXECUTABLE, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(checkpoint_path.exists)
        finally:
            process.kill()
    with np.load(checkpoint_path) as checkpoint:
        first_training_loss = checkpoint["losses"][0, 0]

    assert "different settings" in run_regfuse(*arguments, "--lambda", "1").stderr
    resumed = run_regfuse(*arguments, timeout=900)
    assert resumed.returncode == 0, resumed.stderr
    assert "preparing" not in resumed.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.loss.png", "model.npz"]
    assert b"PHANTOM-1" not in model_path.read_bytes().replace(b"\0", b"")

    model = load_model(model_path)
    (record,) = model.card.records
    assert record.patient_count == 2
    assert record.example_count == 24
    assert not record.is_supervised
    assert len(record.training_losses) == 20
    assert record.training_losses[0] == pytest.approx(first_training_loss, abs=1e-5)
    assert compute_tre_ratio(model) < 0.9

    completed = run_route(phantom_directory, tmp_path, deformable="network", model=str(model_path))
    assert completed.returncode == 0, completed.stdout
    quality_path = next(tmp_path.glob("out/*/quality.json"))
    assert json.loads(quality_path.read_text())["model"] == model.name
    registration = dcmread(list_dicom_files(tmp_path / "out")[0])
    assert model.name in registration.ContributingEquipmentSequence[0].ContributionDescription


def test_fine_tuning_starts_from_the_shipped_weights(cohort_directory, tmp_path):
    model_path = tmp_path / "tuned.npz"
    options = "--from shipped --epochs 1 --augment 1 --optimiser rmsprop --batch 2 --dropout 0.1"
    completed = run_regfuse("train", cohort_directory, "--out", model_path, *options.split())
    assert completed.returncode == 0, completed.stderr
    tuned_model = load_model(model_path)
    shipped_model = load_model(get_shipped_model_path(Task.MR_TO_CT))
    assert tuned_model.card.records[:-1] == shipped_model.card.records
    assert 0 < np.abs(tuned_model.weights[0] - shipped_model.weights[0]).max() < 0.01


def test_sweep_writes_its_table_and_does_not_repeat_finished_trials(cohort_directory, tmp_path):
    options = "--size small --batch 1 --rate 1e-3 --lambda 0.1,2 --folds 2 --epochs 2 --augment 1"
    arguments = ["sweep", cohort_directory, "--out", tmp_path, *options.split()]
    completed = run_regfuse(*arguments)
    assert "trial 4 of 4" in completed.stdout, completed.stderr
    rows = list(csv.DictReader((tmp_path / "sweep.csv").read_text("utf-8-sig").splitlines()))
    assert [row["smoothness"] for row in rows] == ["0.1", "2.0"]
    for row in rows:
        assert 0.5 < float(row["jacobian_min"]) <= 1
        assert row["dice_gain"]

    repeated = run_regfuse(*arguments)
    assert repeated.returncode == 0
    assert "trial" not in repeated.stdout
    assert (tmp_path / "sweep.png").exists()


def test_invalid_hyperparameter_is_reported_with_its_option(tmp_path):
    completed = run_regfuse("train", "--out", tmp_path / "model.npz", "--lambda", "-1")
    assert completed.returncode == 2
    assert "--lambda -1.0" in completed.stderr


def test_tensorflow_is_imported_only_by_a_route_with_a_network(phantom_directory, tmp_path, monkeypatch):
    marker_path = tmp_path / "imported"
    (tmp_path / "tensorflow.py").write_text(f"open({str(marker_path)!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run_route(phantom_directory, tmp_path, deformable="iterative").returncode == 0
    assert not marker_path.exists()
    run_route(phantom_directory, tmp_path, deformable="network")
    assert marker_path.exists()
