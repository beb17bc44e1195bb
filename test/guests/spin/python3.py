"""An application for version 3 of Spin's Python SDK, whose interfaces are those of WASI 0.2."""

from spin_sdk import key_value, mqtt, variables
from spin_sdk.http import IncomingHandler as Handler
from spin_sdk.http import Request, Response
from spin_sdk.wit.imports import atomics, wasi_config_store, wasi_keyvalue_store
from spin_sdk.wit.types import Err


def answer(operation: str, name: str) -> str:
    if operation == "variable":
        return f"{variables.get(name)} {wasi_config_store.get(name)}"
    if operation == "visit":
        visits = atomics.increment(wasi_keyvalue_store.open(name), "visits", 1)
        with key_value.open(name) as store:
            store.set("last", b"python3")
            return f"{visits} {store.get('last').decode()} {','.join(store.get_keys())}"
    return str(mqtt.open(name, "", "", 1))


class IncomingHandler(Handler):
    def handle_request(self, request: Request) -> Response:
        try:
            text = answer(*request.uri.split("/")[-2:])
        except Err as error:
            text = repr(error.value)
        return Response(200, {}, text.encode())
