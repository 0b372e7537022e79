"""Login sessions. One ends at its timeouts, when the user's password changes, or when the node stops."""

import secrets
import threading
import time
from dataclasses import dataclass, field
from http import HTTPStatus

from daemon.database.node_database import NodeDatabase

IDLE_TIMEOUT_SECONDS = 30 * 60
MAX_SESSION_SECONDS = 12 * 60 * 60
# The rate limit on failed logins from one client address, for one user name and for all names together.
FAILURE_WINDOW_SECONDS = 5 * 60
MAX_FAILURES_PER_USER = 5
MAX_FAILURES_PER_ADDRESS = 30


class LoginError(Exception):
    """A login was refused, with the HTTP status for the response."""

    def __init__(self, message: str, status: HTTPStatus) -> None:
        super().__init__(message)
        self.status = status


def _generate_token() -> str:
    return secrets.token_urlsafe(32)


@dataclass
class Session:
    """The session of a logged-in user. Its times are from `time.monotonic`."""

    user_name: str
    password_hash: str | None
    login_time: float
    last_activity_time: float
    id: str = field(default_factory=_generate_token)
    csrf_token: str = field(default_factory=_generate_token)

    def is_expired(self, now: float) -> bool:
        """Return whether the idle timeout or the maximum duration has passed."""
        return now - self.last_activity_time > IDLE_TIMEOUT_SECONDS or now - self.login_time > MAX_SESSION_SECONDS


@dataclass(frozen=True)
class _LoginFailure:
    time: float
    client_address: str
    user_name: str


class SessionStore:
    """The open sessions and the recent failed logins, in memory."""

    def __init__(self, database: NodeDatabase) -> None:
        self._database = database
        self._login_lock = threading.Lock()
        self._sessions: dict[str, Session] = {}
        self._failures: list[_LoginFailure] = []

    def _enforce_rate_limit(self, user_name: str, client_address: str, now: float) -> None:
        self._failures = [failure for failure in self._failures if failure.time > now - FAILURE_WINDOW_SECONDS]
        failed_names = [failure.user_name for failure in self._failures if failure.client_address == client_address]
        if len(failed_names) >= MAX_FAILURES_PER_ADDRESS or failed_names.count(user_name) >= MAX_FAILURES_PER_USER:
            message = f"Too many failed logins. Try again in {FAILURE_WINDOW_SECONDS // 60} minutes."
            raise LoginError(message, HTTPStatus.TOO_MANY_REQUESTS)

    def _remove_expired_sessions(self, now: float) -> None:
        for session in list(self._sessions.values()):
            if session.is_expired(now):
                self.log_out(session)

    def log_in(self, user_name: str, password: str, client_address: str) -> Session:
        """Verify the password and open a session. Raises `LoginError`."""
        users = self._database.users
        now = time.monotonic()
        with self._login_lock:  # one password hash at a time, since each takes 64 MB
            self._enforce_rate_limit(user_name, client_address, now)
            if not users.verify_password(user_name, password):
                self._failures.append(_LoginFailure(now, client_address, user_name))
                # The user name is not recorded, because people type passwords into that field.
                detail = f"incorrect user name or password from {client_address}"
                self._database.audit.record_event("login refused", detail)
                raise LoginError("The user name or password is incorrect.", HTTPStatus.UNAUTHORIZED)
            self._remove_expired_sessions(now)
            session = Session(user_name, users.get_password_hash(user_name), login_time=now, last_activity_time=now)
            self._sessions[session.id] = session
        self._database.audit.record_event("login", f"from {client_address}", actor=user_name)
        return session

    def find_session(self, session_id: str, *, is_user_activity: bool) -> Session | None:
        """Return the session if it is still valid. User activity restarts its idle timeout."""
        now = time.monotonic()
        session = self._sessions.get(session_id)
        if session is None or session.is_expired(now):
            return None
        if self._database.users.get_password_hash(session.user_name) != session.password_hash:
            return None
        if is_user_activity:
            session.last_activity_time = now
        return session

    def log_out(self, session: Session) -> None:
        """End the session."""
        self._sessions.pop(session.id, None)
