"""A shop's product pages: GET /NAME renders the file /data/products/NAME.json as HTML.

The name is not checked for `..`. The policy decides which files a request can reach.
"""

import html
import json
from pathlib import Path
from string import Template

from componentize_py_types import Ok
from wit_world import exports
from wit_world.imports import types

# WASI accepts at most this many bytes in one blocking write.
CHUNK_SIZE = 4096


def render(name):
    """Returns the status and the text of the page for the product `name`."""
    try:
        product = json.loads(Path(f"/data/products/{name}.json").read_text())
    except FileNotFoundError:
        return 404, "There is no such product.\n"
    except PermissionError:
        return 403, "Permission denied.\n"
    template = Template(Path("templates/product.html").read_text())
    fields = {key: html.escape(str(value)) for key, value in product.items()}
    return 200, template.safe_substitute(fields)


class IncomingHandler(exports.IncomingHandler):
    def handle(self, request, response_out):
        with request:
            path = request.path_with_query() or "/"
        status, text = render(path.partition("?")[0].removeprefix("/"))

        headers = [("content-type", b"text/html; charset=utf-8")]
        response = types.OutgoingResponse(types.Fields.from_list(headers))
        response.set_status_code(status)
        body = response.body()
        types.ResponseOutparam.set(response_out, Ok(response))
        content = text.encode()
        with body.write() as stream:
            for start in range(0, len(content), CHUNK_SIZE):
                stream.blocking_write_and_flush(content[start : start + CHUNK_SIZE])
        types.OutgoingBody.finish(body, None)
