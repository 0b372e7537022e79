"""DICOM input and output: readers, writers and network services."""
