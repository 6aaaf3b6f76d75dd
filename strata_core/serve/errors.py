"""A refusal or a failure, in the form that OpenAI's clients read."""

from strata_core.util.errors import StrataError


class ApiError(StrataError):
    """An error with an HTTP status. `param` names the part of the request that is at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    @property
    def body(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} {problem}", param=param)
