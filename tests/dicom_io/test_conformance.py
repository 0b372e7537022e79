"""The conformance statement agrees with the code."""

from pydicom import uid
from pydicom.pixels import get_decoder

from dicom_io.net import query_retrieve_scu, storage_commitment, verification
from dicom_io.net.status import StoreStatus
from dicom_io.net.storage_contexts import IMAGE_TRANSFER_SYNTAXES
from dicom_io.readers import files, headers, stacks, structure_sets
from tests.support.conformance import CONFORMANCE_STATEMENT, read_uid_table


def test_the_statement_lists_the_storage_sop_classes():
    expected = [*headers.IMAGE_SOP_CLASSES, uid.RTStructureSetStorage, uid.RTDoseStorage]
    assert read_uid_table("Storage classes used") == expected


def test_the_statement_lists_the_transfer_syntaxes_in_order_of_preference():
    assert read_uid_table("Transfer syntaxes for images") == IMAGE_TRANSFER_SYNTAXES


def test_the_statement_lists_the_other_services():
    assert read_uid_table("Other services") == [
        verification.Verification,
        storage_commitment.StorageCommitmentPushModel,
        query_retrieve_scu.FIND_SOP_CLASS,
        *query_retrieve_scu.RETRIEVE_SOP_CLASSES.values(),
    ]


def test_the_statement_lists_the_failure_statuses():
    for status in set(StoreStatus) - {StoreStatus.SUCCESS}:
        assert f"| {status:04X} |" in CONFORMANCE_STATEMENT


def test_the_statement_contains_the_limits():
    limits = (
        headers.MAX_FRAMES,
        int(stacks.MAX_EXTENT_MM),
        files.MAX_INFLATED_BYTES >> 20,
        structure_sets.MAX_ROIS,
        structure_sets.MAX_CONTOUR_POINTS,
    )
    for limit in limits:
        assert f" {limit:,} " in CONFORMANCE_STATEMENT


def test_every_image_transfer_syntax_has_a_decoder():
    for transfer_syntax in IMAGE_TRANSFER_SYNTAXES:
        assert get_decoder(transfer_syntax).is_available, transfer_syntax.name
