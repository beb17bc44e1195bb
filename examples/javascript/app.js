// A link preview service: GET /?url=PAGE fetches the page and returns its title.
//
// It fetches any URL that a client names. The policy decides which servers it can reach.

async function preview(request) {
  const url = new URL(request.url).searchParams.get("url");
  if (!url) {
    return reply(400, { error: "name a page with ?url=" });
  }
  try {
    const page = await fetch(url);
    const title = /<title>(.*?)<\/title>/is.exec(await page.text());
    return reply(200, { status: page.status, title: title?.[1].trim() ?? null });
  } catch {
    return reply(502, { error: "cannot fetch the page" });
  }
}

function reply(status, body) {
  const headers = { "content-type": "application/json" };
  return new Response(`${JSON.stringify(body)}\n`, { status, headers });
}

addEventListener("fetch", (event) => event.respondWith(preview(event.request)));
