"""The view of a case on disk, as plain arrays that the console memory-maps."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from daemon.domain.job import RESULT_FORMAT, VIEW_FILE
from daemon.reporting.transform_files import load_transform, save_transform
from pipeline.core.grid import Grid
from pipeline.core.stage import Stage
from pipeline.core.volume import Volume
from pipeline.visualization.case_view import CaseView
from pipeline.visualization.options import FusionParameters, FusionRule


def _save_volume(volume: Volume, directory: Path, name: str) -> dict[str, Any]:
    """Write the voxels, and return the entry of the index."""
    np.save(directory / f"{name}.npy", volume.voxels)
    grid = volume.grid
    entry = {"name": name, "shape": grid.shape, "origin_mm": grid.origin_mm, "steps_mm": grid.spacing_vectors}
    if grid.slice_offsets is not None:
        entry["slice_offsets"] = grid.slice_offsets
    return entry


def _load_volume(entry: dict[str, Any], directory: Path) -> Volume:
    voxels = np.asarray(np.load(directory / f"{entry['name']}.npy", mmap_mode="c"))
    slice_offsets = np.array(entry["slice_offsets"], float) if "slice_offsets" in entry else None
    grid = Grid(voxels.shape, np.array(entry["origin_mm"], float), np.array(entry["steps_mm"], float), slice_offsets)
    return Volume(voxels, grid)


def save_view(view: CaseView, case_directory: Path) -> None:
    """Write the volumes and transforms of `view`, and then their index."""
    index_path = case_directory / VIEW_FILE
    directory = index_path.parent
    directory.mkdir(exist_ok=True)
    for stage, transform in view.transforms.items():
        save_transform(transform, directory / f"{stage}.npz")
    roi_entries = {
        role: [_save_volume(volume, directory, f"{role}-{index}") for index, volume in enumerate(volumes)]
        for role, volumes in view.roi_distance_maps.items()
    }
    index = {
        "format": RESULT_FORMAT,
        "scans": {role: _save_volume(volume, directory, role) for role, volume in view.volumes.items()},
        "modalities": view.modalities,
        "windows": view.windows,
        "outlines": roi_entries,
        "stages": list(view.transforms),
        "centre_mm": view.center_mm,
        "side_mm": view.side_length_mm,
        "focus_mm": view.focus_mm,
        "fusion": view.fusion,
    }
    index_path.write_text(json.dumps(index, default=np.ndarray.tolist))


def load_view(case_directory: Path) -> CaseView:
    """Open the files of `save_view`."""
    index_path = case_directory / VIEW_FILE
    directory = index_path.parent
    index = json.loads(index_path.read_text())
    wavelet, approximation_rule, detail_rule = index["fusion"]
    return CaseView(
        volumes={role: _load_volume(entry, directory) for role, entry in index["scans"].items()},
        modalities=index["modalities"],
        windows=index["windows"],
        roi_distance_maps={
            role: [_load_volume(entry, directory) for entry in entries] for role, entries in index["outlines"].items()
        },
        transforms={Stage(stage): load_transform(directory / f"{stage}.npz") for stage in index["stages"]},
        center_mm=np.array(index["centre_mm"]),
        side_length_mm=index["side_mm"],
        focus_mm=np.array(index["focus_mm"]),
        fusion=FusionParameters(wavelet, FusionRule(approximation_rule), FusionRule(detail_rule)),
    )
