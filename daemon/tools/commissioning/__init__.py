"""`regfuse commission`: cases with a known ground truth, run with the settings of the site."""
