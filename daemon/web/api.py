"""The JSON API. It accepts a bearer token and never a cookie, so another site cannot make a browser call it."""

from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query
from fastapi.responses import FileResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from daemon.cases.queries import get_case_details, get_case_summary
from daemon.domain.job import REPORT_FILE
from daemon.web.console_service import ConsoleService
from daemon.web.parameters import CaseActionRequest, CaseFilter, CaseId


def create_api_router(service: ConsoleService) -> APIRouter:
    """Create the routes under /api."""
    database = service.database

    def authenticate_token(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
        user_name = database.users.find_token_owner(bearer.credentials)
        if not user_name:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "the API token is not valid")
        return user_name

    router = APIRouter(prefix="/api", dependencies=[Depends(authenticate_token)])

    @router.get("/cases")
    def list_cases(case_filter: Annotated[CaseFilter, Query()]) -> list[dict[str, Any]]:
        return service.list_cases(case_filter)

    @router.get("/cases/{case_id}")
    def get_case(case_id: CaseId) -> dict[str, Any]:
        return get_case_details(database, service.get_case(case_id).id)

    @router.post("/cases/{case_id}")
    def execute_action(
        case_id: CaseId, action_request: CaseActionRequest, user_name: Annotated[str, Depends(authenticate_token)]
    ) -> dict[str, Any]:
        next_case_id = service.execute_action(case_id, action_request, user_name)
        return get_case_summary(database, service.get_case(next_case_id))

    @router.get("/cases/{case_id}/report.pdf")
    def get_report(case_id: CaseId) -> FileResponse:
        return FileResponse(service.get_report_file(case_id, REPORT_FILE))

    @router.get("/status")
    def get_status() -> dict[str, Any]:
        return service.get_status()

    @router.post("/peers/{peer_name}/echo")
    def verify_destination(peer_name: str) -> dict[str, Any]:
        return {"problem": service.verify_destination(peer_name)}

    return router
