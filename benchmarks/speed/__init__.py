"""The run time of each feature through each interface, compared with elastix and Orthanc."""
