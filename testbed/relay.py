"""A TCP relay on loopback whose connections can be dropped."""

import socket
import threading
import time
from contextlib import suppress

from testbed.process import HOST, Server, allocate_port


class Relay(Server):
    def __init__(self, target_port: int) -> None:
        self.port, self._target_port = allocate_port(), target_port
        self._listener = socket.socket()
        self._connections: set[socket.socket] = set()
        self._is_discarding = False

    def drop_connections(self, discard_seconds: float = 0) -> int:
        """First discards responses, so that requests take effect unacknowledged. Returns how many it dropped."""
        self._is_discarding = True
        time.sleep(discard_seconds)
        connections = list(self._connections)
        _shut_down(*connections)
        self._is_discarding = False
        return len(connections)

    def _open(self) -> None:
        self._listener.bind((HOST, self.port))
        self._listener.listen(128)
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _close(self) -> None:
        _shut_down(self._listener, *self._connections)
        self._listener.close()

    def _accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve_client, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve_client(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection((HOST, self._target_port)) as server:
            self._connections.add(client)
            responses = threading.Thread(target=self._copy_bytes, args=[server, client, True], daemon=True)
            responses.start()
            self._copy_bytes(client, server, False)
            responses.join()
        self._connections.discard(client)

    def _copy_bytes(self, source: socket.socket, target: socket.socket, is_response: bool) -> None:
        has_lost_bytes = False
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                # TCP never delivers bytes that follow lost ones.
                if not (has_lost_bytes := has_lost_bytes or (is_response and self._is_discarding)):
                    target.sendall(data)
        _shut_down(source, target)


def _shut_down(*connections: socket.socket) -> None:
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
