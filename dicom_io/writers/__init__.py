"""Writers that convert pipeline types to DICOM files."""
