import numpy as np
import pytest
from pydicom import dcmread, uid

from dicom_io.readers.series import read_series_directory
from dicom_io.readers.structure_sets import read_structure_set
from dicom_io.writers.series_metadata import SeriesMetadata
from dicom_io.writers.structure_sets import write_structure_set
from pipeline.structures.roi import Roi
from tests.support.dicom_files import modify_files
from tests.support.requirements import find_public_data
from tests.support.series_factory import create_circular_contour


@pytest.fixture
def series(series_factory):
    return read_series_directory(series_factory.write_series("T2"))


@pytest.fixture
def circle_mm(series):
    return create_circular_contour(series.volume.grid, slice_index=2, radius_mm=6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "structure_set.dcm"


@pytest.fixture
def write_and_read(series, path):
    def write_and_read(rois, modify=lambda _: None, roi_description="", include_generated=False):
        write_structure_set(rois, series, SeriesMetadata(1, "Contours"), path, roi_description=roi_description)
        modify_files([path], modify)
        frame_of_reference_uid = series.header.frame_of_reference_uid
        return read_structure_set(path, frame_of_reference_uid, series.volume.grid, include_generated=include_generated)

    return write_and_read


def test_round_trip_preserves_name_type_color_contours_and_points(write_and_read, circle_mm):
    expected = Roi("Größe 腫瘍", (circle_mm,), (np.array([1.0, -20, 30]),), "GTV", (1, 2, 3))
    (actual,) = write_and_read([expected]).rois
    assert actual.name == expected.name
    assert actual.interpreted_type == expected.interpreted_type
    assert actual.color == expected.color
    assert np.allclose(actual.contours_mm, expected.contours_mm, atol=1e-3)
    assert np.allclose(actual.points_mm, expected.points_mm)


def test_contours_are_matched_by_roi_number_and_an_empty_roi_is_noted(write_and_read, circle_mm):
    rois = [Roi("a", (circle_mm,)), Roi("b", (circle_mm,))]
    result = write_and_read(rois, lambda dataset: dataset.ROIContourSequence.pop(0))
    assert [roi.name for roi in result.rois] == ["b"]
    assert result.notes == ['ROI "a" is empty']


def test_unsupported_geometric_type_is_noted_and_other_contours_are_kept(write_and_read, circle_mm):
    def change_geometric_types(dataset):
        first, second = dataset.ROIContourSequence[0].ContourSequence
        first.ContourGeometricType = "OPEN_PLANAR"
        second.ContourGeometricType = "CLOSEDPLANAR_XOR"
        del second.ContourImageSequence

    result = write_and_read([Roi("a", (circle_mm, circle_mm))], change_geometric_types)
    assert len(result.rois[0].contours_mm) == 1
    assert "OPEN_PLANAR" in result.notes[0]


@pytest.mark.filterwarnings("ignore")
def test_contour_data_with_vr_un_is_parsed(write_and_read, series, circle_mm, path):
    def store_long_contour_in_explicit_vr(dataset):
        contour_mm = create_circular_contour(series.volume.grid, slice_index=2, radius_mm=6, point_count=6000)
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.ROIContourSequence[0].ContourSequence[0].ContourData = contour_mm.round(4).ravel().tolist()

    result = write_and_read([Roi("a", (circle_mm,))], store_long_contour_in_explicit_vr)
    assert result.rois[0].contours_mm[0].shape == (6000, 3)
    assert dcmread(path).ROIContourSequence[0].ContourSequence[0].get_item("ContourData").VR == "UN"


def test_roi_in_another_frame_of_reference_is_ignored(write_and_read, circle_mm):
    def change_frame_of_reference(dataset):
        dataset.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = "1.2.3"

    assert write_and_read([Roi("a", (circle_mm,))], change_frame_of_reference).rois == []


def test_roi_on_nonparallel_planes_is_excluded(write_and_read, circle_mm):
    result = write_and_read([Roi("a", (circle_mm, circle_mm[:, [0, 2, 1]]))])
    assert result.rois == []
    assert "do not lie on evenly spaced parallel planes" in result.notes[0]


@pytest.mark.parametrize(("include_generated", "expected_names"), [(False, []), (True, ["a"])])
def test_generated_roi_is_read_only_on_request(write_and_read, circle_mm, include_generated, expected_names):
    rois = [Roi("a", (circle_mm,))]
    result = write_and_read(rois, roi_description="Mapped by regfuse", include_generated=include_generated)
    assert [roi.name for roi in result.rois] == expected_names


def test_roi_above_the_contour_length_limit_is_excluded(write_and_read, series, circle_mm):
    points_mm = create_circular_contour(series.volume.grid, slice_index=2, radius_mm=100, point_count=2000)
    shuffled_mm = points_mm[np.random.default_rng(0).permutation(2000)]
    result = write_and_read([Roi("long", (shuffled_mm,) * 500), Roi("a", (circle_mm,))])
    assert [roi.name for roi in result.rois] == ["a"]
    assert "(limit 5 km)" in result.notes[0]


def test_real_structure_set_is_read():
    directory = find_public_data("mr-gammaplan-rtstruct")
    series = read_series_directory(directory / "image")
    structure_set_path = next((directory / "mask").iterdir())
    result = read_structure_set(structure_set_path, series.header.frame_of_reference_uid, series.volume.grid)
    assert len(result.rois) >= 2
    assert all(roi.contours_mm for roi in result.rois)
