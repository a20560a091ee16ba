"""A headless browser whose open page is checkpointed and rolled back.

It needs an image named `browser`, with Chromium and its WebDriver: see docs/python.md.
"""

import json
import urllib.request
from typing import Any

from coppice_vm import Sandbox

# The basket is only in the page's memory, so no reload could bring it back.
PAGE = "<script>basket = []</script><button onclick='basket.push(`pear`)'>Add</button>"
CHROMIUM = {"args": ["--headless", "--no-sandbox", "--disable-gpu"]}

with Sandbox.create("browser") as box, box.forward(9515) as driver:

    def post(path: str, **body: object) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(driver.url + path, json.dumps(body).encode(), timeout=900) as reply:
            return json.load(reply)["value"]

    def script(code: str) -> Any:
        return post(f"{session}/execute/sync", script=code, args=[])

    box.write_file("/tmp/shop.html", PAGE)
    # WebDriver checks the Host header, in which our port is not its own.
    server = box.spawn(["chromedriver", "--port=9515", "--allowed-origins=*"])
    with server.attach() as log:
        while "started successfully" not in next(log).text:
            pass
    opened = post("/session", capabilities={"alwaysMatch": {"goog:chromeOptions": CHROMIUM}})
    session = f"/session/{opened['sessionId']}"
    post(f"{session}/url", url="file:///tmp/shop.html")

    script("document.querySelector('button').click()")
    one_pear = box.checkpoint()
    print("checkpointed:", script("return basket"))

    post(f"{session}/url", url="about:blank")
    print("left the page:", script("return window.basket"))

    box.rollback(one_pear)
    print("rolled back:", script("return basket"))
