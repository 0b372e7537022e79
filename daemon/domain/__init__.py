"""The types that all layers of the daemon share. Nothing here has side effects."""
