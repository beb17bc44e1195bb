"""An HTTP component in Python. It answers with the file that the path names, or with a greeting."""

from componentize_py_types import Ok
from wit_world import exports
from wit_world.imports import types


def answer(path):
    if path == "/":
        return b"hello"
    try:
        with open(path, "rb") as file:
            return file.read(4096)
    except OSError as error:
        return type(error).__name__.encode()


class IncomingHandler(exports.IncomingHandler):
    def handle(self, request, response_out):
        with request:
            text = answer(request.path_with_query())
        response = types.OutgoingResponse(types.Fields())
        body = response.body()
        types.ResponseOutparam.set(response_out, Ok(response))
        with body.write() as stream:
            stream.blocking_write_and_flush(text)
        types.OutgoingBody.finish(body, None)
