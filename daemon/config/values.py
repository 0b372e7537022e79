"""The value types of config.yaml, which accept what administrators type."""

import re
import stat
from collections.abc import Sequence
from datetime import timedelta
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    WithJsonSchema,
)

type KeyPath = tuple[str | int, ...]
type ConfigProblem = tuple[KeyPath, str]

_SECONDS_BY_UNIT = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_MAX_LISTED_CHOICES = 30


class Section(BaseModel):
    """A mapping in config.yaml. The alias of a field is its key, and is the only accepted spelling."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
    )


def format_suggestion(value: str, choices: Sequence[str]) -> str:
    """Suggest the choice that is closest to the invalid `value`, or else list the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    for match in get_close_matches(value.lower(), by_lower_case, 1):
        return f'did you mean "{by_lower_case[match]}"?'
    if 0 < len(choices) < _MAX_LISTED_CHOICES:
        return f"choose from {', '.join(choices)}"
    return "no similar name exists"


def _parse_duration(value: Any) -> timedelta:
    if isinstance(value, timedelta):
        return value
    text = str(value).strip().lower()
    if text == "0":
        return timedelta(0)
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *([a-z]+)", text)
    if match is None or match[2] not in _SECONDS_BY_UNIT:
        raise ValueError("expected a number and a unit, such as 30s, 5m, 12h or 30d")
    return timedelta(seconds=float(match[1]) * _SECONDS_BY_UNIT[match[2]])


def _validate_ae_title(value: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", value):
        raise ValueError("an AE title has 1 to 16 ASCII characters and no backslash")
    return value


def _validate_pattern(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from error
    return value


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    config_directory = (info.context or {}).get("directory") or Path()
    return (config_directory / path.expanduser()).absolute()


def _require_file(path: Path) -> Path:
    try:
        is_file = stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        is_file = False
    except OSError as error:
        raise ValueError(f"{path} cannot be accessed: {error.strerror}") from None
    if not is_file:
        raise ValueError(f"there is no file {path}")
    return path


Duration = Annotated[
    timedelta,
    BeforeValidator(_parse_duration),
    PlainSerializer(lambda duration: f"{duration.total_seconds():g}s", when_used="json"),
    WithJsonSchema({"type": ["string", "integer"], "examples": ["30s", "5m", "30d"]}),
]
PositiveDuration = Annotated[Duration, Field(gt=timedelta(0))]
AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
Host = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(pattern=r"^\w[\w.-]{0,39}$")]
Port = Annotated[int, Field(ge=1, le=65535)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_validate_pattern)]
Directory = Annotated[Path, AfterValidator(_resolve_path)]
File = Annotated[Directory, AfterValidator(_require_file)]

OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)
UpperCase = BeforeValidator(lambda value: value.strip().upper() if isinstance(value, str) else value)
LowerCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
