"""Runs the endpoints under uvicorn, and ends them promptly."""

import asyncio
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from strata_core.serve.worker import Worker

_FAREWELL_SECONDS = 0.5  # for clients to take their last error, before their connections are cut


class Server(uvicorn.Server):
    """A server that stops promptly. Plain uvicorn waits for every answer, and then lets SIGTERM kill the process."""

    def __init__(self, worker: Worker, app: ASGIApp, on_ready: Callable[[], None]) -> None:
        super().__init__(
            uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False, proxy_headers=False)
        )
        self._worker, self._on_ready = worker, on_ready
        self.was_interrupted = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        self.was_interrupted |= sig == signal.SIGINT

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.stop()
        asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._cut_connections)
        await super().shutdown(sockets)
        await self._worker.close()

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
