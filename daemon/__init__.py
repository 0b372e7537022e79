"""The DICOM node, its tools and its command line."""

import os

# Idle OpenMP threads that spin make a case ten times slower when another process needs a core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
