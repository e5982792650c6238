"""A chat-completions server on loopback, which sends exactly the bytes that a test asks for."""

import contextlib
import json
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 11, "completion_tokens": 5, "total_tokens": 16, "prompt_tokens_details": {"cached_tokens": 3}}
ENVELOPE = {"id": "chatcmpl-1", "created": 1, "model": "fake"}


@dataclass
class Response:
    """`pieces` are written one by one; a function among them is called. With `drop`, the body is left unfinished."""

    pieces: list
    status: int = 200
    headers: dict = field(default_factory=dict)
    content_type: str = "application/json"
    drop: bool = False


@dataclass
class ReceivedRequest:
    path: str
    headers: dict
    body: dict
    port: int


DISCONNECT = Response([], status=0)


def json_response(value, status=200, **headers):
    return Response([json.dumps(value).encode()], status, {k.replace("_", "-"): v for k, v in headers.items()})


def error_response(status, message="Something went wrong", **headers):
    return json_response({"error": {"message": message, "type": "error"}}, status, **headers)


def make_call(name, arguments="{}", id="call_1", **fields):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def completion_response(content=None, *, finish="stop", usage=USAGE, **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **fields}, "finish_reason": finish}
    return json_response(
        {**ENVELOPE, "object": "chat.completion", "choices": [choice]} | ({"usage": usage} if usage else {})
    )


def make_chunk(finish=None, **delta):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    return {**ENVELOPE, "object": "chat.completion.chunk", "choices": choices}


def make_usage_chunk(usage=USAGE):
    return make_chunk() | {"choices": [], "usage": usage}


def encode_event(value):
    return b"data: " + json.dumps(value).encode() + b"\n\n"


def stream_response(*chunks, done=True, drop=False):
    pieces = [encode_event(each) if isinstance(each, dict) else each for each in chunks]
    return Response(pieces + [b"data: [DONE]\n\n"] * (done and not drop), content_type="text/event-stream", drop=drop)


def named_stream_response(events):
    """A stream in which each event is named by its type, as in the Messages and Responses APIs."""
    return stream_response(*(f"event: {each['type']}\n".encode() + encode_event(each) for each in events), done=False)


def reply_with(content=None, *, tool_calls=(), **fields):
    """A well-formed reply, streamed if the request asks for that."""
    finish = "tool_calls" if tool_calls else "stop"

    def respond(request):
        if not request.body.get("stream"):
            return completion_response(
                content, finish=finish, **fields, **({"tool_calls": tool_calls} if tool_calls else {})
            )
        chunks = [make_chunk(role="assistant")]
        for name, value in {**fields, "content": content or ""}.items():
            halves = [value[: len(value) // 2], value[len(value) // 2 :]] if isinstance(value, str) else [value]
            chunks += [make_chunk(**{name: half}) for half in halves if half]
        chunks += [make_chunk(tool_calls=[each | {"index": index}]) for index, each in enumerate(tool_calls)]
        return stream_response(*chunks, make_chunk(finish), make_usage_chunk())

    return respond


class FakeServer(ThreadingHTTPServer):
    """Answers with each step of `script` in turn, then keeps to the last. A step may be a function of the request."""

    request_queue_size = 4096

    def __init__(self, *script, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.script = list(script)
        self.requests = []
        self.connections = set()
        self.changed = threading.Condition()
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def respond(self, request):
        with self.changed:
            self.requests.append(request)
            step = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        return step(request) if callable(step) else step

    def wait_until_idle(self):
        """Whether the client closes every connection."""
        with self.changed:
            return self.changed.wait_for(lambda: not self.connections, 10)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            with contextlib.suppress(OSError):
                super().handle()
        finally:
            with self.server.changed:
                self.server.connections.discard(self.connection)
                self.server.changed.notify_all()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])).decode())
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.respond(ReceivedRequest(self.path, headers, body, self.client_address[1]))
        self.close_connection = response.drop or response is DISCONNECT
        if response is DISCONNECT:
            return
        self.send_response(response.status)
        for header in {
            "content-type": response.content_type,
            "transfer-encoding": "chunked",
            **response.headers,
        }.items():
            self.send_header(*header)
        self.end_headers()
        for piece in response.pieces:
            if callable(piece):
                piece(self.connection)
            elif piece:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        if not response.drop:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
