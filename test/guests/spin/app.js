// An application for Spin's JavaScript SDK.
import { Store } from "fermyon:spin/key-value@2.0.0";
import { Connection } from "fermyon:spin/mqtt@2.0.0";
import * as variables from "fermyon:spin/variables@2.0.0";
import * as config from "wasi:config/store@0.2.0-draft-2024-09-27";
import { increment } from "wasi:keyvalue/atomics@0.2.0-draft2";
import { open } from "wasi:keyvalue/store@0.2.0-draft2";

function answer(operation, name) {
  if (operation === "variable") return `${variables.get(name)} ${config.get(name)}`;
  if (operation === "visit") {
    const [visits, store] = [increment(open(name), "visits", 1n), Store.open(name)];
    store.set("last", new TextEncoder().encode("javascript"));
    return `${visits} ${new TextDecoder().decode(store.get("last"))} ${store.getKeys()}`;
  }
  return String(Connection.open(name, "", "", 1n));
}

addEventListener("fetch", (event) => {
  let text;
  try {
    text = answer(...event.request.url.split("/").slice(-2));
  } catch (error) {
    text = JSON.stringify(error.payload ?? error.message);
  }
  event.respondWith(new Response(text));
});
