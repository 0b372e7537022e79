"""Which cases the series of one patient define."""

from dataclasses import replace

import pytest
from pydicom import uid

from daemon.domain.candidate import Pairing
from daemon.matching.matcher import match_series
from daemon.workflows.registry import load_node_config, validate_route
from dicom_io.writers.phantom import create_study
from tests.support.dicom_files import list_dicom_files
from tests.support.requirements import REPOSITORY_ROOT
from tests.support.series_factory import create_random_volume

SHIPPED_ROUTES = load_node_config(REPOSITORY_ROOT / "config.yaml").routes


def create_routes(fixed=None, moving=None, **other_inputs):
    """Create one head route from MR to CT, with the given keys added to its inputs."""
    inputs = {"fixed": {"modality": "CT"} | (fixed or {}), "moving": {"modality": "MR"} | (moving or {})}
    return [validate_route({"name": "head", "inputs": inputs | other_inputs})]


def list_candidates(series_factory, routes=SHIPPED_ROUTES, **options):
    """Return the state, the fixed label and the moving label of each candidate, sorted."""
    candidates = match_series(series_factory.read_series_records(), routes, **options).candidates
    return sorted(
        (candidate.state, candidate.fixed.label, candidate.moving.label if candidate.moving else "")
        for candidate in candidates
    )


def describe_only_candidate(series_factory, routes=SHIPPED_ROUTES, **options):
    (candidate,) = match_series(series_factory.read_series_records(), routes, **options).candidates
    return f"{candidate.state}: {candidate.reason}"


def test_typical_studies_give_one_case_for_each_weighting(series_factory):
    write_series = series_factory.write_series
    write_series("CT", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series("CT", ConvolutionKernel="H31s")
    write_series("CT", ConvolutionKernel="H70h", volume=create_random_volume(16))
    write_series("CT", SOPClassUID=uid.SecondaryCaptureImageStorage, SeriesDescription="Dose report")
    write_series("T1", SeriesDescription="AAHead_Scout")
    write_series("T1", SeriesDescription="a")
    write_series("T2", SeriesDescription="b")
    write_series("T2", SeriesDescription="c", ScanningSequence=["SE", "IR"], InversionTime=2500)
    write_series("T2", SeriesDescription="d", ScanningSequence="EP")
    write_series("T2", SeriesDescription="e", ImageType=["DERIVED", "PRIMARY", "DIFFUSION", "ADC"])
    write_series("T1", SeriesDescription="f", ImageType=["DERIVED", "SECONDARY", "MPR"])
    assert list_candidates(series_factory) == [
        ("queued", "CT series 2", "FLAIR series 8"),
        ("queued", "CT series 2", "T1 series 6"),
        ("queued", "CT series 2", "T2 series 7"),
    ]


def test_the_contoured_ct_and_the_newest_mr_are_preferred(series_factory):
    series_factory.write_series("CT", volume=create_random_volume(16))
    contoured_directory = series_factory.write_series("CT", ConvolutionKernel="BONE")
    series_factory.write_series("T2", create_study("P1", days_ago=9))
    series_factory.write_series("T2")
    series_factory.write_structure_set(contoured_directory)
    assert list_candidates(series_factory) == [("queued", "CT series 2", "T2 series 4")]


def test_tied_series_are_held_until_one_is_paired_manually(series_factory):
    for contrast in ("CT", "T1", "T1"):
        series_factory.write_series(contrast)
    assert describe_only_candidate(series_factory) == (
        "held: T1 series 2 and T1 series 3 match the route equally well; pair the series manually"
    )
    ct, other_mr, chosen_mr = series_factory.read_series_records()
    pairing = Pairing(
        "head",
        ct.uid,
        ct.header.frame_of_reference_uid,
        chosen_mr.uid,
        is_manual=True,
        known_instance_counts={series.uid: len(series.instances) for series in (ct, other_mr, chosen_mr)},
    )
    assert list_candidates(series_factory, pairings=[pairing]) == [("queued", "CT series 1", "T1 series 3")]


def test_a_replan_ct_is_held_if_it_would_reuse_the_mr(series_factory):
    series_factory.write_series("CT")
    series_factory.write_series("T2")
    series_factory.write_series("CT", create_study("P1"))
    assert {state for state, _, _ in list_candidates(series_factory)} == {"held"}
    ct, mr, _ = series_factory.read_series_records()
    pairing = Pairing("head", ct.uid, ct.header.frame_of_reference_uid, mr.uid)
    assert list_candidates(series_factory, pairings=[pairing]) == [
        ("held", "CT series 3", "T2 series 2"),
        ("queued", "CT series 1", "T2 series 2"),
    ]


def test_cone_beam_pelvis_and_pet_cts_give_no_case(series_factory):
    series_factory.write_series("T2")
    series_factory.write_series("CT", create_study("P1"), SeriesDescription="CBCT Head")
    series_factory.write_series("CT", create_study("P1"), BodyPartExamined="PELVIS")
    series_factory.write_series("CT")
    series_factory.write_series("CT", Modality="PT", SOPClassUID=uid.PositronEmissionTomographyImageStorage)
    assert list_candidates(series_factory) == []
    series_factory.write_series("CT", create_study("P1"))
    assert list_candidates(series_factory) == [("queued", "CT series 6", "T2 series 1")]


@pytest.mark.parametrize(("sender", "expected_count"), [("pacs", 0), ("ct-sim", 1)])
def test_only_a_ct_from_a_listed_sender_gives_a_case(series_factory, sender, expected_count):
    series_factory.write_series("CT")
    series_factory.write_series("T2")
    patient_series = [replace(series, senders=frozenset([sender])) for series in series_factory.read_series_records()]
    assert len(match_series(patient_series, SHIPPED_ROUTES).candidates) == expected_count


def test_a_waiting_candidate_names_what_is_missing(series_factory):
    ct_directory = series_factory.write_series("CT")
    series_factory.write_series("T2", create_study("P1", days_ago=31))
    assert describe_only_candidate(series_factory) == (
        "waiting: waiting for an MR (T1 or T2 or FLAIR) within 30 days of CT series 1"
    )
    series_factory.write_series("T2")
    assert describe_only_candidate(series_factory, is_receiving=True) == (
        "waiting: a peer is still sending instances of the patient"
    )
    assert describe_only_candidate(series_factory, now=29) == "waiting: waiting for 30 s without a new slice"
    assert describe_only_candidate(series_factory, now=30).startswith("queued")
    contoured_routes = create_routes(contours={"required": True})
    assert "waiting for a structure set on CT series 1" in describe_only_candidate(series_factory, contoured_routes)
    series_factory.write_structure_set(ct_directory)
    list_dicom_files(ct_directory)[-1].unlink()
    assert describe_only_candidate(series_factory) == (
        "waiting: CT series 1 lacks 1 of the 8 images that its structure set references"
    )


def test_routes_select_by_any_attribute(series_factory):
    series_factory.write_series("CT", StationName="SIM2")
    series_factory.write_series("T1")
    series_factory.write_series("T2")
    assert list_candidates(series_factory, create_routes(fixed={"tags": {"StationName": "^sim1$"}})) == []
    routes = create_routes(fixed={"tags": {"StationName": "^sim2$"}}, moving={"description": "t2"})
    assert list_candidates(series_factory, routes) == [("queued", "CT series 1", "T2 series 3")]


def test_an_mr_to_mr_route_does_not_pair_a_series_with_itself(series_factory):
    for contrast in ("CT", "T1", "T2"):
        series_factory.write_series(contrast)
    routes = create_routes(fixed={"modality": "MR", "weighting": "T2"})
    assert list_candidates(series_factory, routes) == [("queued", "T2 series 3", "T1 series 2")]


def test_a_result_that_is_sent_back_is_not_an_input(series_factory):
    series_factory.write_series("CT")
    series_factory.write_series("T2", SeriesDescription="DEFORMED MR T2 S2 [regfuse]")
    assert describe_only_candidate(series_factory).startswith("waiting: waiting for an MR")


def test_two_patient_names_under_one_id_are_held(series_factory):
    series_factory.write_series("CT")
    series_factory.write_series("T2", PatientName="Someone^Else")
    assert describe_only_candidate(series_factory) == "held: identity conflict: the instances differ in PatientName"
