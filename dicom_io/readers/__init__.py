"""Readers that convert DICOM files to headers and pipeline types."""
