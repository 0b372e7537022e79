"""The request parameters that the pages and the API share. An alias is the name of its field in a request."""

from typing import Annotated

from fastapi import Path
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from daemon.cases.action_rules import CaseAction
from daemon.domain.enums import CaseState

_MAX_ROW_ID = 2**62  # within SQLite's integers
_EmptyAsNone = BeforeValidator(lambda value: value or None)

CaseId = Annotated[int, Path(ge=1, le=_MAX_ROW_ID)]


class CaseFilter(BaseModel):
    """The query of a case list. An empty value does not filter."""

    search_text: str = Field("", alias="q", max_length=200)
    state: Annotated[CaseState | None, _EmptyAsNone] = None
    route_name: str = Field("", alias="route", max_length=200)
    before_id: int = Field(0, alias="before", ge=0, le=_MAX_ROW_ID)


class CaseActionRequest(BaseModel):
    """An action on a case, from a form or from the API."""

    model_config = ConfigDict(str_strip_whitespace=True)

    action: CaseAction
    comment: str = Field(min_length=1, max_length=500)
    revision: str | None = None  # of the case that the user saw; the action fails if the case has changed
    confirm_identity: bool = False
    fixed_series_uid: str = Field("", alias="fixed")
    moving_series_uid: str = Field("", alias="moving")
