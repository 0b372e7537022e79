"""The workflows, and the processing steps that they share.

The node imports `protocol`, `registry`, `trials` and each workflow's `definition` and `settings`. All other modules
load numerical libraries, and only workers and tools import them.
"""
