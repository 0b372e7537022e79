import numpy as np
import pytest
from pydicom import dcmread, uid
from scipy.spatial.transform import Rotation

from dicom_io.readers.series import read_series_directory
from dicom_io.readers.stacks import IncompleteSeriesError
from dicom_io.writers.datasets import create_dataset, format_decimal_strings, generate_uid
from pipeline.core.errors import InvalidInputError
from pipeline.core.grid import AXIAL_DIRECTION, Grid
from pipeline.core.interpolation import sample_volume
from pipeline.core.volume import Volume
from tests.support.dicom_files import list_dicom_files, modify_files
from tests.support.requirements import find_public_data
from tests.support.series_factory import create_random_volume

TRANSFER_SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLSLossless,
]


def set_transfer_syntax(dataset, transfer_syntax):
    if transfer_syntax.is_compressed:
        dataset.compress(transfer_syntax, generate_instance_uid=False)
    else:
        dataset.file_meta.TransferSyntaxUID = transfer_syntax


def assert_same_in_patient_coordinates(actual, expected):
    assert np.allclose(sample_volume(actual, expected.grid.get_points(), np.nan), expected.voxels, atol=0.05)


@pytest.mark.parametrize("seed", range(16))
def test_volume_is_independent_of_orientation_order_rescale_and_transfer_syntax(series_factory, seed):
    rng = np.random.default_rng(seed)
    direction = AXIAL_DIRECTION @ Rotation.random(rng=rng).as_matrix()
    spacing_vectors = direction * rng.uniform(0.4, 5, (3, 1)) * rng.choice([-1, 1], (3, 1))
    spacing_vectors[0] += rng.choice([0, 0.3]) * spacing_vectors[1]  # gantry tilt
    voxels = create_random_volume().voxels - 200
    volume = Volume(voxels, Grid(voxels.shape, rng.uniform(-300, 300, 3), spacing_vectors))
    directory = series_factory.write_series("CT", volume=volume, GantryDetectorTilt=-30)

    def randomize_encoding(image):
        slope = rng.choice([1, 0.5, 0.25])
        intercept = rng.integers(-100, 100)
        stored_values = ((image.pixel_array - 1024.0 - intercept) / slope).astype(np.int16)
        image.set_pixel_data(stored_values, "MONOCHROME2", 16, generate_instance_uid=False)
        image.RescaleSlope = slope
        image.RescaleIntercept = int(intercept)
        image.InstanceNumber = int(rng.integers(1000))
        orientation = np.array(image.ImageOrientationPatient) + rng.normal(0, 1e-8, 6)
        image.ImageOrientationPatient = format_decimal_strings(orientation)
        set_transfer_syntax(image, TRANSFER_SYNTAXES[seed % len(TRANSFER_SYNTAXES)])

    modify_files(list_dicom_files(directory), randomize_encoding)
    assert_same_in_patient_coordinates(read_series_directory(directory).volume, volume)


def test_slices_with_an_intentional_spacing_change_keep_their_positions(series_factory):
    locations_mm = np.cumsum([0, 3, 3, 3, 3, 6, 6, 6, 6, 6.0])
    mean_spacing_mm = locations_mm[-1] / 9
    voxels = create_random_volume(10).voxels
    spacing_vectors = AXIAL_DIRECTION * [[mean_spacing_mm], [1], [1]]
    volume = Volume(voxels, Grid(voxels.shape, np.zeros(3), spacing_vectors, locations_mm / locations_mm[-1] * 9))
    directory = series_factory.write_series("CT", volume=volume)
    assert_same_in_patient_coordinates(read_series_directory(directory).volume, volume)


@pytest.mark.parametrize("missing_indices", [[1], [7], [18], [4, 5], [4, 6], [3, 5, 7, 9, 11]])
def test_series_with_missing_slices_is_incomplete(series_factory, missing_indices):
    directory = series_factory.write_series("CT", volume=create_random_volume(20))
    paths = list_dicom_files(directory)
    for index in missing_indices:
        paths[index].unlink()
    with pytest.raises(IncompleteSeriesError, match="a slice is missing between"):
        read_series_directory(directory)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "localizer"),
        ({"ImagePositionPatient": None}, "no position"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, "orientation or size differs"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage}, "not a CT or MR image"),
    ],
)
def test_single_unrelated_instance_is_excluded_with_a_note(series_factory, attributes, reason):
    directory = series_factory.write_series("CT")
    unrelated = dcmread(list_dicom_files(directory)[0])
    unrelated.update({"SOPInstanceUID": generate_uid(), **attributes})
    unrelated.save_as(directory / "0000.dcm")
    series = read_series_directory(directory)
    assert_same_in_patient_coordinates(series.volume, create_random_volume())
    (note,) = series.notes
    assert reason in note


@pytest.mark.parametrize("padding_value", [-2000, 30000])
def test_ct_padding_is_replaced_with_air(series_factory, padding_value):
    def pad_first_pixel(image):
        pixels = image.pixel_array.astype(np.int16)
        pixels[0, 0] = padding_value
        image.set_pixel_data(pixels, "MONOCHROME2", 16)
        image.add_new("PixelPaddingValue", "SS", padding_value)

    directory = series_factory.write_series("CT")
    modify_files(list_dicom_files(directory), pad_first_pixel)
    assert (read_series_directory(directory).volume.voxels[:, 0, 0] == -1000).all()


def test_header_above_the_voxel_limit_is_rejected(series_factory):
    directory = series_factory.write_series("CT")
    modify_files(list_dicom_files(directory), lambda image: image.update({"Rows": 65535, "Columns": 65535}))
    with pytest.raises(InvalidInputError, match="voxels; the limit is"):
        read_series_directory(directory)


@pytest.mark.parametrize("sop_class_uid", [uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage])
def test_enhanced_ct_is_rescaled_per_frame(series_factory, tmp_path, sop_class_uid):
    slices = [dcmread(path) for path in reversed(list_dicom_files(series_factory.write_series("CT")))]
    stored_frames = np.array([image.pixel_array + index for index, image in enumerate(slices)])
    enhanced = slices[0]
    enhanced.PerFrameFunctionalGroupsSequence = [
        create_dataset(
            PlanePositionSequence=[create_dataset(ImagePositionPatient=image.ImagePositionPatient)],
            PixelValueTransformationSequence=[create_dataset(RescaleSlope=1, RescaleIntercept=-1024 - index)],
        )
        for index, image in enumerate(slices)
    ]
    enhanced.SharedFunctionalGroupsSequence = [
        create_dataset(
            PlaneOrientationSequence=[create_dataset(ImageOrientationPatient=enhanced.ImageOrientationPatient)],
            PixelMeasuresSequence=[create_dataset(PixelSpacing=enhanced.PixelSpacing)],
        )
    ]
    enhanced.set_pixel_data(stored_frames, "MONOCHROME2", 16)
    enhanced.SOPClassUID = sop_class_uid
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "RescaleIntercept"):
        delattr(enhanced, keyword)
    directory = tmp_path / "enhanced"
    directory.mkdir()
    enhanced.save_as(directory / "instance")
    assert_same_in_patient_coordinates(read_series_directory(directory).volume, create_random_volume())


def test_real_ct_with_gantry_tilt_and_nonuniform_spacing_is_complete():
    grid = read_series_directory(find_public_data("ct-tilt-ge")).volume.grid
    tilt_degrees = np.degrees(np.arcsin(grid.direction[0] @ grid.direction[1]))
    assert grid.slice_offsets is not None
    assert abs(tilt_degrees) == pytest.approx(18.5, abs=0.1)


def test_real_enhanced_mr_is_read():
    series = read_series_directory(find_public_data("mr-enhanced/xa30/5_anat-T1w_acq-tfl"))
    assert series.volume.grid.shape == (96, 128, 128)


def test_longest_echo_of_a_real_dual_echo_series_is_selected():
    series = read_series_directory(find_public_data("mr-multiecho"))
    assert series.volume.grid.shape[0] == 36
    assert {frame.echo_time_ms for _, frame in series.stack.slices} == {7.65}
    assert series.header.acquisition.echo_time_ms == 7.65
    assert series.notes == ("36 excluded: an echo other than the longest (7.65 ms)",)
