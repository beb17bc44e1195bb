"""An application for version 5 of Spin's Python SDK, whose interfaces are those of WASI 0.3."""

from componentize_py_types import Err
from spin_sdk import key_value, mqtt, util, variables
from spin_sdk.http import Handler, Request, Response
from spin_sdk.wit.imports import wasi_config_store_0_2_0_draft_2024_09_27 as config
from spin_sdk.wit.imports import (
    wasi_filesystem_preopens_0_3_0_rc_2026_03_15 as preopens,
)
from spin_sdk.wit.imports import wasi_filesystem_types_0_3_0_rc_2026_03_15 as files
from spin_sdk.wit.imports import wasi_keyvalue_atomics_0_2_0_draft2 as atomics
from spin_sdk.wit.imports import wasi_keyvalue_store_0_2_0_draft2 as buckets


async def open_with_release_candidate(name: str) -> str:
    directory = next(fd for fd, path in preopens.get_directories() if path == "/data")
    await directory.open_at(
        files.PathFlags(0), name, files.OpenFlags(0), files.DescriptorFlags.READ
    )
    return "opened"


async def answer(operation: str, name: str) -> str:
    if operation == "variable":
        return f"{await variables.get(name)} {config.get(name)}"
    if operation == "visit":
        visits = atomics.increment(buckets.open(name), "visits", 1)
        with await key_value.open(name) as store:
            await store.set("last", b"python5")
            keys = await util.collect(await store.get_keys())
            return f"{visits} {(await store.get('last')).decode()} {','.join(keys)}"
    if operation == "open":
        return await open_with_release_candidate(name)
    return str(await mqtt.open(name, "", "", 1))


class HttpHandler(Handler):
    async def handle_request(self, request: Request) -> Response:
        try:
            text = await answer(*request.uri.split("/")[-2:])
        except Err as error:
            text = repr(error.value)
        return Response(200, {}, text.encode())
