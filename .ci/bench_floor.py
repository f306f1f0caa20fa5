"""The benchmark's floor: bare http.server, with one synced SQLite insert or one select."""

import sqlite3
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

db = sqlite3.connect(sys.argv[2], isolation_level=None, check_same_thread=False)
db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (body)")
lock = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with lock:
            row = db.execute("INSERT INTO log VALUES (?)", [body]).lastrowid
        self.reply(b'{"row":%d}' % row)

    def do_GET(self) -> None:
        with lock:
            query = "SELECT body FROM log WHERE rowid > ? LIMIT 50"
            rows = db.execute(query, [int(self.path[1:])]).fetchall()
        self.reply(b"[%b]" % b",".join(body for (body,) in rows))

    def reply(self, body: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
