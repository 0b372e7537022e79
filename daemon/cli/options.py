"""The options and arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_CONFIG_PATH = Path("config.yaml")
MAX_ROW_ID = 2**62  # within SQLite's integers

ConfigOption = Annotated[
    Path, typer.Option("--config", envvar="REGFUSE_CONFIG", description="The node's YAML config file.")
]
JsonOption = Annotated[bool, typer.Option("--json", description="Print JSON.")]
CaseIdArgument = Annotated[int, typer.Argument(metavar="case", ge=1, le=MAX_ROW_ID, description="The case ID.")]
