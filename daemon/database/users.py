"""The table `users`: the accounts of the console and the API."""

import hashlib
import re
import secrets
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Literal

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from daemon.database.audit import NODE_ACTOR, AuditLog
from daemon.database.connection import Connection
from daemon.domain.errors import InvalidActionError

MIN_PASSWORD_LENGTH = 10
_USER_NAME = re.compile(r"\w[\w.@-]{0,39}")
_TOKEN_BYTES = 32


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _normalize_password(password: str) -> str:
    """Normalize the Unicode form, since keyboards compose accented letters differently."""
    return unicodedata.normalize("NFKC", password)


@cache
def _get_dummy_hash() -> str:
    """Return the hash that is verified for an unknown user, so that the response time reveals no user names."""
    return PasswordHasher().hash(secrets.token_hex())


@dataclass(frozen=True)
class UserSummary:
    """A user, and which credentials are set."""

    name: str
    has_password: bool
    has_token: bool


class UserRepository:
    """Stores only hashes of passwords and tokens. Invalid arguments raise `InvalidActionError`."""

    def __init__(self, connection: Connection, audit: AuditLog) -> None:
        self._connection = connection
        self._audit = audit

    def _set_credential(self, name: str, credential: Literal["password", "token"], digest: str, actor: str) -> None:
        if not _USER_NAME.fullmatch(name) or name == NODE_ACTOR:
            raise InvalidActionError(
                f'a user name must have 1 to 40 letters, digits or . @ - _, and must not be "{NODE_ACTOR}"'
            )
        column = f"{credential}_hash"
        with self._connection.transaction():
            self._connection.execute(
                f"INSERT INTO users (name, {column}) VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET {column} = ?2",
                name,
                digest,
            )
            self._audit.record_event("user", f"a new {credential} was set for {name}", actor=actor)

    def set_password(self, name: str, password: str, actor: str) -> None:
        """Set the console password of a user, and create the user if necessary."""
        if len(password) < MIN_PASSWORD_LENGTH:
            raise InvalidActionError(f"a password must have at least {MIN_PASSWORD_LENGTH} characters")
        self._set_credential(name, "password", PasswordHasher().hash(_normalize_password(password)), actor)

    def create_token(self, name: str, actor: str) -> str:
        """Create an API token, which replaces the user's earlier one, and create the user if necessary."""
        token = secrets.token_urlsafe(_TOKEN_BYTES)
        self._set_credential(name, "token", _hash_token(token), actor)
        return token

    def delete_user(self, name: str, actor: str) -> None:
        """Delete a user and their credentials."""
        if not self._connection.execute("DELETE FROM users WHERE name = ? RETURNING name", name):
            raise InvalidActionError(f"there is no user {name}")
        self._audit.record_event("user", f"{name} was removed", actor=actor)

    def list_users(self) -> list[UserSummary]:
        """Return all users."""
        return [
            UserSummary(name=row["name"], has_password=bool(row["password_hash"]), has_token=bool(row["token_hash"]))
            for row in self._connection.execute("SELECT name, password_hash, token_hash FROM users")
        ]

    def get_password_hash(self, name: str) -> str | None:
        """Return None for an unknown user, or one without a password."""
        return self._connection.fetch_value("SELECT password_hash FROM users WHERE name = ?", name)

    def verify_password(self, name: str, password: str) -> bool:
        """Return whether `password` is that of the user. The time taken does not depend on whether the user exists."""
        password_hash = self.get_password_hash(name) or _get_dummy_hash()
        try:
            return PasswordHasher().verify(password_hash, _normalize_password(password))
        except VerificationError:
            return False

    def find_token_owner(self, token: str) -> str | None:
        """Return the name of the user whose API token this is, or None."""
        return self._connection.fetch_value("SELECT name FROM users WHERE token_hash = ?", _hash_token(token))
