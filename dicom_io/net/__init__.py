"""DICOM networking: associations, service class users, the listener, and DICOMweb."""
