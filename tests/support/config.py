"""The node configuration that tests start from."""

from daemon.tools.mock_peers import LOOPBACK_HOST, find_free_port
from daemon.workflows.registry import get_workflow


def create_config_values(tps_port, outputs=None):
    """Create the YAML values of a node on free ports, with one head route that sends `outputs` to the peer "tps"."""
    if outputs is None:
        outputs = get_workflow("head").default_outputs
    inputs = {"fixed": {"modality": "CT"}, "moving": {"modality": "MR"}, "contours": {"roi": "ventric"}}
    return {
        "node": {"port": find_free_port(), "data_dir": "data", "disk_reserve_gb": 0},
        "peers": {
            "ct-sim": {"ae_title": "CT_SIM", "host": LOOPBACK_HOST},
            "tps": {"ae_title": "TPS", "host": LOOPBACK_HOST, "port": tps_port},
        },
        "routes": [{"name": "head", "inputs": inputs, "quiet": "0.5s", "send": {"tps": list(outputs)}}],
        "delivery": {"first_retry": "0.2s", "longest_retry": "1s"},
        "http": {"port": find_free_port()},
    }
