"""Training runs and parameter sweeps: `regfuse train` and `regfuse sweep`."""
