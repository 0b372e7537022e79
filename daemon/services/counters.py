"""The Prometheus counters of one node."""

from prometheus_client import CollectorRegistry, Counter, disable_created_metrics


class NodeCounters:
    """Counts events since the start, by the label `outcome`. Several nodes can share a process."""

    def __init__(self) -> None:
        disable_created_metrics()  # otherwise each counter also exports a *_created gauge
        self.registry = CollectorRegistry()
        self.instances = self._create_counter("instances", "Instances received since the start, by outcome")
        self.connections = self._create_counter("connections", "Connections rejected since the start")
        self.results = self._create_counter("results", "Cases computed since the start, by quality gate verdict")

    def _create_counter(self, name: str, description: str) -> Counter:
        return Counter(name, description, ["outcome"], namespace="regfuse", registry=self.registry)
