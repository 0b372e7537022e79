"""The evidence of whether a peer has sent all that it meant to send."""

import secrets
from dataclasses import dataclass, field


@dataclass(eq=False)
class Transfer:
    """The instances of one association, or of one retrieve."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    start_times: dict[str, float] = field(default_factory=dict)  # by series UID: the time of its first instance
    refused_instances: dict[str, str] = field(default_factory=dict)  # the series UID of each SOPInstanceUID
    problem: str | None = None  # why the transfer is not clean
