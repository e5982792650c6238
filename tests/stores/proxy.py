"""A loopback proxy to PostgreSQL that can break the connection at a chosen statement."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

READY = b"Z\0\0\0\5I"
"""What the server says once a transaction has wait_for_exit."""


class ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.upstream) as self.upstream:
            self.fault = None
            responses = threading.Thread(target=self.forward_bytes, args=(self.upstream, self.forward_response))
            responses.start()
            self.forward_bytes(self.request, self.forward_request)
            responses.join()

    def forward_bytes(self, source, forward):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and forward(data):
                pass
        for end in (self.request, self.upstream):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def forward_request(self, data):
        self.fault = self.fault or self.server.fault(data)
        if self.fault not in ("before", "silence"):
            self.upstream.sendall(data)
        return self.fault != "before"

    def forward_response(self, data):
        if not self.fault:
            self.request.sendall(data)
        elif data.endswith(READY):
            self.server.committed()
            return False
        return True


@contextmanager
def run_proxy(dsn, fault, committed=lambda: None):
    """A DSN that leads to `dsn`. `fault(bytes_sent)` gives None, or how to treat that connection.

    "before" cuts it before the statement arrives, "after" once it has committed, and "silence" passes nothing on.
    """
    parts = urlsplit(dsn)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.upstream, server.fault, server.committed = (parts.hostname, parts.port or 5432), fault, committed
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        user = parts.netloc.rpartition("@")[0]
        try:
            netloc = f"{user}@127.0.0.1:{server.server_address[1]}"
            yield parts._replace(netloc=netloc, query=f"{parts.query}&sslmode=disable").geturl()
        finally:
            server.shutdown()
