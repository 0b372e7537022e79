"""Connection errors and their descriptions."""

import ssl


class PeerConnectionError(Exception):
    """A peer could not be reached or did not complete an operation, which may succeed later."""


class RequestRefusedError(PeerConnectionError):
    """A peer responded with a failure status. `error_comment` can name the patient, so the message omits it."""

    def __init__(self, message: str, error_comment: str) -> None:
        super().__init__(message)
        self.error_comment = error_comment


def format_connection_error(error: BaseException) -> str:
    """Describe the TLS or socket error that caused `error`, without the URL or any received text."""
    description = type(error).__name__
    cause: BaseException | None = error
    while cause is not None:
        match cause:
            case ssl.SSLCertVerificationError():
                return f"TLS certificate verification failed: {cause.verify_message}"
            case ssl.SSLWantReadError():
                pass
            case ssl.SSLError():
                reason = getattr(cause, "reason", None) or "invalid certificate or key"
                return f"TLS error: {reason.lower().replace('_', ' ')}"
            case OSError(strerror=str(message)):
                description = message
        cause = cause.__cause__ or cause.__context__
    return description
