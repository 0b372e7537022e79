"""The services of a running node, each of which is polled in a supervised thread."""
