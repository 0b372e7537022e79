"""The HTTP interfaces of the node: the review console, its JSON API, and health and metrics."""
