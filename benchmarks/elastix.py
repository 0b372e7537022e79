"""Registration with elastix, tuned for these cases, as the reference method. Requires the "benchmark" extra."""

import time

import itk
import numpy as np

from benchmarks.cases import MethodResult
from pipeline.core.filters import gaussian_smooth
from pipeline.head.intensities import normalize_ct

_HISTOGRAM_BIN_COUNT = 32
_PYRAMID_SPACINGS_MM = (4, 2, 1)
_BSPLINE_GRID_SPACING_MM = 20.0
_BODY_THRESHOLD_HU = -300
_STAGE_PARAMETERS = {
    "rigid": {"MaximumNumberOfIterations": 500, "AutomaticTransformInitialization": "true"},
    "bspline": {"MaximumNumberOfIterations": 150, "NumberOfSpatialSamples": 2048, "Metric1Weight": 1000},
}


def _convert_to_itk_image(volume, dtype=np.float32):
    image = itk.image_from_array(volume.voxels.astype(dtype))
    image.SetSpacing(volume.grid.spacing_mm[::-1].tolist())
    image.SetOrigin(volume.grid.origin_mm.tolist())
    image.SetDirection(itk.matrix_from_array(np.ascontiguousarray(volume.grid.direction[::-1].T)))
    return image


def _create_parameter_object(fixed_grid):
    shrink_factors = np.rint(np.outer(_PYRAMID_SPACINGS_MM, 1 / fixed_grid.spacing_mm[::-1])).clip(1).astype(int)
    common_parameters = {
        "NumberOfHistogramBins": _HISTOGRAM_BIN_COUNT,
        "ImagePyramidSchedule": shrink_factors,
        "RequiredRatioOfValidSamples": 0.05,
        "ErodeMask": "false",
        "WriteResultImage": "false",
    }
    parameter_object = itk.ParameterObject.New()
    for transform_name, stage_parameters in _STAGE_PARAMETERS.items():
        parameter_map = parameter_object.GetDefaultParameterMap(
            transform_name, len(_PYRAMID_SPACINGS_MM), _BSPLINE_GRID_SPACING_MM
        )
        for key, value in (stage_parameters | common_parameters).items():
            parameter_map[key] = np.ravel(value).astype(str).tolist()
        parameter_object.AddParameterMap(parameter_map)
    return parameter_object


def _transform_points(transform, points_mm):
    return np.array([transform.TransformPoint(point_mm) for point_mm in points_mm.tolist()])


def register_with_elastix(ct, mr, ct_points_mm):
    """Run a rigid and a B-spline stage. The time excludes the CT intensity normalization and the mask."""
    smoothed = gaussian_smooth(ct, sigma_mm=0.8)
    fixed = smoothed.with_voxels(_HISTOGRAM_BIN_COUNT * normalize_ct(smoothed.voxels))
    body_fraction = gaussian_smooth(smoothed.with_voxels(smoothed.voxels > _BODY_THRESHOLD_HU), sigma_mm=(0, 2, 2))
    mask = body_fraction.with_voxels(body_fraction.voxels > 0.05)
    method = itk.ElastixRegistrationMethod.New(
        _convert_to_itk_image(fixed),
        _convert_to_itk_image(mr),
        parameter_object=_create_parameter_object(ct.grid),
        log_to_console=False,
    )
    method.SetFixedMask(_convert_to_itk_image(mask, np.uint8))
    start_time = time.perf_counter()
    method.Update()
    seconds = time.perf_counter() - start_time
    return MethodResult(
        rigid_points_mm=_transform_points(method.GetNthTransform(1), ct_points_mm),
        deformable_points_mm=_transform_points(method.GetCombinationTransform(), ct_points_mm),
        seconds=seconds,
    )
