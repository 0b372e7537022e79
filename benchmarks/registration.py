"""Compare the target registration error and run time of each method and of elastix, without contour guidance.

All methods get the same downsampled volumes. Cases named real-X-anatomy and real-X-none are one real pair with and
without a synthetic deformation. For those, "recovery" is the error in recovering that deformation, and "drift" is the
mean non-rigid displacement without it. Requires the "benchmark" extra unless --without-elastix is given.
"""

import argparse
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cases import MethodResult, crop_to_head, load_case
from pipeline.core.vectors import compute_norms
from pipeline.head.checks import HEAD_CHECKS, HeadTolerances
from pipeline.head.evaluation import compute_head_metrics
from pipeline.head.network_predictor import DisplacementPredictor
from pipeline.head.pyramid import preprocess_head
from pipeline.head.registration import register_head
from pipeline.learning.enums import Task
from pipeline.learning.model_file import get_shipped_model_path, load_model
from pipeline.quality.checks import evaluate_checks
from pipeline.quality.structure_agreement import EvaluationStructures


def register_with_regfuse(ct, mr, ct_points_mm, **options):
    """Register one case. The time includes head and eye segmentation; that of the quality gate is reported apart."""
    start_time = time.perf_counter()
    fixed = preprocess_head(ct, "CT")
    moving = preprocess_head(mr, "MR")
    registration = register_head(fixed, moving, **options)
    end_time = time.perf_counter()
    metrics = compute_head_metrics(fixed, moving, registration, EvaluationStructures())
    gate_seconds = time.perf_counter() - end_time
    verdict = evaluate_checks(HEAD_CHECKS, metrics, HeadTolerances()).verdict
    return MethodResult(
        rigid_points_mm=registration.deformable.rigid.transform_points(ct_points_mm),
        deformable_points_mm=registration.deformable.transform_points(ct_points_mm),
        seconds=end_time - start_time,
        details=f"gate {gate_seconds:.2f} s, {verdict}, MI gain {metrics.deformation.mutual_information_gain:.0%}",
    )


def _create_methods(model_path, include_elastix):
    predictor = DisplacementPredictor(load_model(model_path))
    methods = {
        "iterative": register_with_regfuse,
        "network": partial(register_with_regfuse, predictor=predictor, iterative=False),
        "network+iterative": partial(register_with_regfuse, predictor=predictor),
    }
    if include_elastix:
        from benchmarks.elastix import register_with_elastix

        methods["elastix"] = register_with_elastix
    return methods


def _compute_mean_distance_mm(first_points_mm, second_points_mm):
    return compute_norms(first_points_mm - second_points_mm).mean()


def _print_result(directory, case, method_name, result):
    rigid_error_mm = _compute_mean_distance_mm(result.rigid_points_mm, case.mr_points_mm)
    deformable_error_mm = _compute_mean_distance_mm(result.deformable_points_mm, case.mr_points_mm)
    print(
        f"{directory.parent.name}/{case.name:18} {method_name:18} rigid {rigid_error_mm:6.2f}  "
        f"deformable {deformable_error_mm:6.2f} {result.seconds:6.2f} s  {result.details}",
        flush=True,
    )


def compare_methods(directories, methods):
    """Print one line for each case and method, then the mean recovery and drift of each group of real pairs."""
    residuals_mm = {}
    real_pair_results = defaultdict(list)
    for case_index, directory in enumerate(sorted(directories)):
        case = load_case(directory)
        ct = crop_to_head(case.ct)
        if case_index == 0:  # loads the compiled kernels
            methods["network+iterative"](ct, case.mr, case.ct_points_mm)
        for method_name, register in methods.items():
            result = register(ct, case.mr, case.ct_points_mm)
            _print_result(directory, case, method_name, result)
            residual_mm = result.deformable_points_mm - case.mr_points_mm
            residuals_mm[directory, method_name] = residual_mm
            if not (case.name.startswith("real") and case.name.endswith("-none")):
                continue
            deformed_key = (directory.with_name(case.name.replace("-none", "-anatomy")), method_name)
            if deformed_key in residuals_mm:
                recovery_mm = _compute_mean_distance_mm(residuals_mm[deformed_key], residual_mm)
                drift_mm = _compute_mean_distance_mm(result.deformable_points_mm, result.rigid_points_mm)
                real_pair_results[directory.parent.name, method_name].append((recovery_mm, drift_mm))
    for (group_name, method_name), rows in real_pair_results.items():
        recovery_mm, drift_mm = np.mean(rows, axis=0)
        print(f"{group_name} real pairs {method_name:18} recovery {recovery_mm:.2f}  drift {drift_mm:.2f}")


def main():
    """Run the benchmark from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--model", type=Path, default=get_shipped_model_path(Task.MR_TO_CT))
    parser.add_argument("--without-elastix", action="store_true")
    arguments = parser.parse_args()
    compare_methods(arguments.cases, _create_methods(arguments.model, include_elastix=not arguments.without_elastix))


if __name__ == "__main__":
    main()
