"""Measure the success rate for random poses and fields of view, and check that mismatched image pairs are held."""

import argparse
from collections import Counter
from itertools import permutations
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.cases import load_case
from dicom_io.readers.series import read_series_directory
from pipeline.core.filters import gaussian_smooth
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.head.checks import HEAD_CHECKS, HeadTolerances
from pipeline.head.evaluation import compute_head_metrics
from pipeline.head.pyramid import preprocess_head
from pipeline.head.registration import register_head
from pipeline.quality.checks import Verdict, evaluate_checks
from pipeline.quality.structure_agreement import EvaluationStructures
from pipeline.registration.errors import NoOverlapError

_TOLERANCE_MM = 3


def register_and_evaluate(fixed, moving):
    """Return the verdict and the transform that would be sent, which is None if the images do not overlap."""
    try:
        registration = register_head(fixed, moving)
        metrics = compute_head_metrics(fixed, moving, registration, EvaluationStructures())
    except NoOverlapError:
        return Verdict.HELD, None
    verdict = evaluate_checks(HEAD_CHECKS, metrics, HeadTolerances()).verdict
    transform = registration.deformable if verdict is Verdict.PASSED else registration.rigid
    return verdict, transform


def _crop_to_random_slab(case, axis, rng):
    """Crop the MR to a slab through the head that is 50 to 100 mm thick along `axis`."""
    grid = case.mr.grid
    half_thickness = rng.uniform(25, 50) / grid.spacing_mm[axis]
    head_center = np.median(grid.physical_to_index(case.mr_points_mm)[:, axis])
    center = head_center + rng.uniform(-0.6, 0.6) * half_thickness
    start = max(round(center - half_thickness), 0)
    stop = min(round(center + half_thickness), grid.shape[axis])
    box = [slice(0, size) for size in grid.shape]
    box[axis] = slice(start, stop)
    return case.mr.crop(tuple(box))


def run_random_pose(case, fixed, rng):
    """Register the MR in a random pose, cropped with probability 0.5. Return the verdict and the mean error in mm."""
    axis = rng.integers(3)
    mr = _crop_to_random_slab(case, axis, rng) if rng.random() < 0.5 else case.mr
    motion = RigidTransform.from_point_pair(np.zeros(3), rng.normal(0, 100, 3), Rotation.random(rng=rng))
    moving = preprocess_head(Volume(mr.voxels, mr.grid.apply_transform(motion.matrix)), "MR")
    verdict, transform = register_and_evaluate(fixed, moving)
    if transform is None:
        return verdict, np.inf
    is_visible = mr.grid.contains_points(case.mr_points_mm, margin_mm=4)
    actual_mm = transform.transform_points(case.ct_points_mm[is_visible])
    expected_mm = motion.transform_points(case.mr_points_mm[is_visible])
    return verdict, compute_norms(actual_mm - expected_mm).mean()


def run_random_poses(cases, ct_pyramids, pose_count, rng):
    """Print each pose that does not pass within the tolerance, then the counts and the median error."""
    counts = Counter()
    errors_mm = []
    for pose_index in range(pose_count):
        case_index = pose_index % len(cases)
        verdict, error_mm = run_random_pose(cases[case_index], ct_pyramids[case_index], rng)
        is_accurate = error_mm <= _TOLERANCE_MM
        counts[f"{verdict}, {'within' if is_accurate else 'over'} {_TOLERANCE_MM} mm"] += 1
        errors_mm.append(error_mm)
        if verdict is not Verdict.PASSED or not is_accurate:
            print(f"{pose_index} {cases[case_index].name} {verdict} {error_mm:.2f} mm", flush=True)
    print(dict(counts))
    print(f"median error {np.median(errors_mm):.2f} mm")


def _create_noise_pyramid(volume, rng, sigma_mm):
    noise = volume.with_voxels(1000 * rng.random(volume.grid.shape, np.float32))
    return preprocess_head(gaussian_smooth(noise, sigma_mm), "MR")


def run_mismatched_pairs(cases, ct_pyramids, unrelated_directories, rng):
    """Print the verdict counts for each category of image pairs that must not pass."""
    mr_pyramids = [preprocess_head(case.mr, "MR") for case in cases]
    pairs_by_category = {
        "different people": [
            (ct_pyramids[ct_index], mr_pyramids[mr_index]) for ct_index, mr_index in permutations(range(len(cases)), 2)
        ],
        "mirrored MR": [(ct, mr.mirror_image()) for ct, mr in zip(ct_pyramids, mr_pyramids)],
        "noise": [
            (ct_pyramids[index], _create_noise_pyramid(case.mr, rng, sigma_mm=index % 4))
            for index, case in enumerate(cases)
        ],
    }
    for directory in unrelated_directories:
        series = read_series_directory(directory)
        unrelated = preprocess_head(series.volume, series.header.modality)
        if unrelated.modality == "CT":
            pairs = [(unrelated, mr) for mr in mr_pyramids]
        else:
            pairs = [(ct, unrelated) for ct in ct_pyramids]
        pairs_by_category["/".join(directory.parts[-2:])] = pairs
    for category, pairs in pairs_by_category.items():
        counts = Counter()
        for fixed, moving in pairs:
            verdict, _ = register_and_evaluate(fixed, moving)
            counts[verdict.value] += 1
        print(f"{category}: {dict(counts)}", flush=True)


def main():
    """Run the benchmark from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, nargs="+", help="with --wrong-pairs, each must be a different subject")
    parser.add_argument("--poses", dest="pose_count", type=int, default=0)
    parser.add_argument("--wrong-pairs", action="store_true")
    parser.add_argument(
        "--strangers",
        dest="unrelated_directories",
        metavar="DIRECTORY",
        type=Path,
        nargs="*",
        default=[],
        help="series of further subjects or of other body parts",
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    cases = [load_case(directory) for directory in arguments.cases]
    ct_pyramids = [preprocess_head(case.ct, "CT") for case in cases]
    if arguments.pose_count > 0:
        run_random_poses(cases, ct_pyramids, arguments.pose_count, rng)
    if arguments.wrong_pairs:
        run_mismatched_pairs(cases, ct_pyramids, arguments.unrelated_directories, rng)


if __name__ == "__main__":
    main()
