"""Writing copies of received images for forwarding."""

from pathlib import Path

from pydicom import Dataset, dcmread

from dicom_io.readers.files import translate_parse_errors
from dicom_io.writers.files import InstanceFile, save_instance


def write_uncompressed_copy(source_path: Path, output_path: Path) -> InstanceFile:
    """Write an uncompressed copy of an image, with the same SOPInstanceUID.

    Private elements are removed, because implicit VR would lose their value representations.
    """
    with translate_parse_errors():
        dataset = dcmread(source_path)
        pixels = dataset.pixel_array
        # Top-level private elements may be malformed, and `remove_private_tags` would parse them.
        for tag in sorted(dataset.keys()):
            if tag.is_private:
                del dataset[tag]
        dataset.remove_private_tags()
        del dataset.PixelData
        dataset.add_new("PixelData", "OW", pixels.astype(pixels.dtype.newbyteorder("<")).tobytes())
        copy = Dataset({element.tag: element for element in dataset})
    return save_instance(copy, output_path)
