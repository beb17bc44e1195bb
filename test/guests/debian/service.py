"""A small web service that keeps notes in SQLite, with handlers that stand for an exploit of it."""

import signal
import socket
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def store(note: str) -> str:
    with closing(sqlite3.connect("/srv/data/notes.db")) as database, database:
        database.execute("create table if not exists notes (text)")
        database.execute("insert into notes values (?)", [note])
        return database.execute(
            "select text from notes order by rowid desc"
        ).fetchone()[0]


def connect(port: str) -> str:
    with socket.socket() as peer:
        peer.connect(("127.0.0.1", int(port)))
    return "connected"


HANDLERS: dict[str, Callable[[str], str]] = {
    "/": lambda _: Path("/var/www/html/index.html").read_text(),
    "/store": store,
    "/read": lambda path: Path(path).read_text(),
    "/shell": lambda _: subprocess.getoutput("echo $((6 * 7))"),
    "/connect": connect,
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        path, _, argument = self.path.partition("?")
        try:
            status, body = 200, HANDLERS[path](argument)
        except OSError as error:
            status, body = 500, str(error)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())


signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
ThreadingHTTPServer(("127.0.0.1", 8082), Handler).serve_forever()
