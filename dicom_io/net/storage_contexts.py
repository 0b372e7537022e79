"""The presentation contexts in which instances are received."""

from collections.abc import Collection, Iterable
from itertools import product

from pydicom import uid
from pynetdicom import ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, build_context
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import SOPClassCommonExtendedNegotiation
from pynetdicom.presentation import PresentationContext
from pynetdicom.service_class import ServiceClass
from pynetdicom.sop_class import uid_to_service_class

from dicom_io.readers.headers import CT_SOP_CLASSES, IMAGE_SOP_CLASSES, MR_SOP_CLASSES

UNCOMPRESSED_TRANSFER_SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
# The first that a sender also proposes is accepted, so no sender is asked for lossy compression.
IMAGE_TRANSFER_SYNTAXES = [
    *UNCOMPRESSED_TRANSFER_SYNTAXES,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.JPEG2000,
    uid.HTJ2K,
    uid.JPEGLSNearLossless,
    uid.JPEGExtended12Bit,
    uid.JPEGBaseline8Bit,
]

_STORAGE_SERVICE_CLASS_UID = "1.2.840.10008.4.2"
_STORAGE_UID_PREFIX = "1.2.840.10008.5.1.4.1.1."
_KNOWN_STORAGE_SOP_CLASSES = {context.abstract_syntax for context in AllStoragePresentationContexts}
_IMAGE_SOP_CLASSES_BY_MODALITY = {"CT": CT_SOP_CLASSES, "MR": MR_SOP_CLASSES, "US": (uid.EnhancedUSVolumeStorage,)}
# Scanners put these into image series. A C-GET fails in part unless it offers a context for each instance.
_ACCOMPANYING_SOP_CLASSES = (
    uid.RawDataStorage,
    uid.MRSpectroscopyStorage,
    uid.SecondaryCaptureImageStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
)


def _is_unlisted_storage_class(sop_class_uid: uid.UID) -> bool:
    """Return whether a SOP class that pynetdicom does not know is private, or a retired or new storage class."""
    if not sop_class_uid.is_valid or uid_to_service_class(sop_class_uid) is not ServiceClass:
        return False
    return sop_class_uid.is_private or sop_class_uid.startswith(_STORAGE_UID_PREFIX)


def create_storage_contexts(proposed_sop_class_uids: Collection[uid.UID]) -> list[PresentationContext]:
    """Create a context for each proposed storage SOP class, so that a sender can transfer a whole study.

    The images that can be read are limited to the transfer syntaxes that can be decoded.
    """
    contexts = []
    for sop_class_uid in proposed_sop_class_uids:
        if sop_class_uid in _KNOWN_STORAGE_SOP_CLASSES or _is_unlisted_storage_class(sop_class_uid):
            other_syntaxes = [] if sop_class_uid in IMAGE_SOP_CLASSES else ALL_TRANSFER_SYNTAXES
            contexts.append(build_context(sop_class_uid, [*IMAGE_TRANSFER_SYNTAXES, *other_syntaxes]))
    return contexts


def assign_storage_service(
    _: Event, sop_class_uids: Iterable[uid.UID]
) -> dict[uid.UID, SOPClassCommonExtendedNegotiation]:
    """Handle EVT_SOP_COMMON. pynetdicom aborts at a C-STORE request of a SOP class whose service it does not know."""
    items = {}
    for sop_class_uid in filter(_is_unlisted_storage_class, sop_class_uids):
        item = SOPClassCommonExtendedNegotiation()
        item.sop_class_uid = sop_class_uid
        item.service_class_uid = uid.UID(_STORAGE_SERVICE_CLASS_UID)
        items[sop_class_uid] = item
    return items


def create_c_get_contexts(modality: str) -> list[PresentationContext]:
    """Create the contexts for the sub-operations that retrieve series of `modality` and structure sets.

    A peer accepts one transfer syntax in each context, so a peer that does not transcode needs a context for each.
    """
    sop_class_uids = (*_IMAGE_SOP_CLASSES_BY_MODALITY.get(modality, ()), uid.RTStructureSetStorage)
    pairs = [
        *product(sop_class_uids, IMAGE_TRANSFER_SYNTAXES),
        *product(_ACCOMPANYING_SOP_CLASSES, UNCOMPRESSED_TRANSFER_SYNTAXES),
    ]
    return [build_context(sop_class_uid, transfer_syntax) for sop_class_uid, transfer_syntax in pairs]
