"""The state that the threads of a node share."""

import threading
from collections import deque
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from daemon.config.schema import Config
from daemon.database.node_database import NodeDatabase
from daemon.services.counters import NodeCounters
from daemon.services.transfers import TransferTracker
from dicom_io.net.receive_budget import ReceiveBudget

_MAX_RECORDED_REJECTIONS = 200


class Rejection(NamedTuple):
    """A rejected connection. `time` is a Unix time."""

    time: float
    reason: str


@dataclass
class NodeContext:
    """The config, database and in-memory state of a node. A reload replaces `config` as a whole."""

    config: Config
    database: NodeDatabase
    _: KW_ONLY
    transfers: TransferTracker = field(init=False)
    counters: NodeCounters = field(default_factory=NodeCounters)
    rejections: deque[Rejection] = field(default_factory=lambda: deque(maxlen=_MAX_RECORDED_REJECTIONS))
    receive_budget: ReceiveBudget = field(default_factory=ReceiveBudget)
    stopping: threading.Event = field(default_factory=threading.Event)
    scheduler_wakeup: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.transfers = TransferTracker(self.database)
