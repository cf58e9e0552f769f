"""A schema registry's HTTP API, for what the testbed's Apicurio lacks: GUIDs, a login, and injected failures."""

import json
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit
from uuid import UUID

CREDENTIALS = "reader:s3cret"


class RegistryDouble(HTTPServer):
    """A schema's GUID is its id, written as a UUID. `failure` is a status to answer everything with."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.schemas, self.failure = [], None
        self.settings = {"url": f"http://127.0.0.1:{self.server_port}", "basic.auth.user.info": CREDENTIALS}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add(self, schema):
        entry = {"schema": json.dumps(schema)}
        if entry not in self.schemas:
            self.schemas.append(entry)
        return self.schemas.index(entry) + 1


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match self._split_path():
            case ["schemas", "ids", number]:
                schema_id = int(number)
            case ["schemas", "guids", guid]:
                schema_id = UUID(guid).int
            case _:
                return self._send_json(404, {"error_code": 404, "message": "HTTP 404 Not Found"})
        if not 0 < schema_id <= len(self.server.schemas):
            return self._send_json(404, {"error_code": 40403, "message": "Schema not found"})
        return self._send_json(200, self.server.schemas[schema_id - 1] | {"id": schema_id})

    def do_POST(self):
        entry = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._send_json(200, {"id": self.server.add(json.loads(entry["schema"]))})

    def log_message(self, *_):
        pass

    def _split_path(self):
        return [unquote(part) for part in urlsplit(self.path).path.strip("/").split("/")]

    def _send_json(self, status, body):
        is_authorized = self.headers["Authorization"] == f"Basic {b64encode(CREDENTIALS.encode()).decode()}"
        if failure := self.server.failure or (not is_authorized and 401):
            status, body = failure, {"error_code": failure, "message": "No"}
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
