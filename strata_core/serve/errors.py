"""A refusal or a failure, with its HTTP status."""

from strata_core.protocols.request import Request
from strata_core.text.conversation import Json
from strata_core.util.errors import InputError, ParameterError, StrataError


class ApiError(StrataError):
    """An error with an HTTP status. `param` names the part of the request that is at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    def body(self, api: type[Request]) -> Json:
        return api.error_body(self.status, str(self), self._param, self._code)


def api_error(error: Exception) -> ApiError:
    """Returns any error as the client should hear of it."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ParameterError):
        return ApiError(400, str(error), param=error.param, code=error.code)
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    return ApiError(500, str(error) if isinstance(error, StrataError) else f"{error!r:.300}")
