"""A build hook that rejects an unsupported Python version.

Older versions of pip, such as 23.0 in Debian 12, download the dependencies before they check `requires-python`.
"""

import platform
import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PythonVersionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        requirement = self.metadata.core.python_constraint
        if not requirement.contains(platform.python_version(), prereleases=True):
            sys.exit(
                f"regfuse requires Python {requirement}, but {sys.executable} is Python {platform.python_version()}. "
                "See docs/installation.md."
            )
