"""The installed Chromium, driven through its DevTools pipe, which needs no library and no port."""

import base64
import fcntl
import io
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from PIL import Image

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is missing")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --hide-scrollbars "
    "--disable-background-networking --disable-component-update --remote-debugging-pipe"
)


@contextmanager
def chromium(profile):
    (their_input, ours_out), (ours_in, their_output) = os.pipe(), os.pipe()
    # Chromium reads descriptor 3 and writes 4, so these two must be neither.
    theirs = [fcntl.fcntl(end, fcntl.F_DUPFD, 10) for end in (their_input, their_output)]
    options = [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    options += [f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    start = ["bash", "-c", 'exec chromium "$@" 3<&{} 4>&{}'.format(*theirs), "-", *options]
    process = subprocess.Popen(start, pass_fds=theirs, stderr=subprocess.DEVNULL)
    for end in (their_input, their_output, *theirs):
        os.close(end)
    with open(ours_out, "wb", buffering=0) as commands, open(ours_in, "rb", buffering=0) as replies:
        try:
            yield Tab(commands, replies)
        finally:
            commands.close()  # Chromium then quits.
            process.wait(60)


class Tab:
    def __init__(self, commands, replies):
        self.commands, self.replies, self.unread, self.session = commands, replies, b"", {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Page", "Log", "Runtime", "Network"):
            self.call(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self.unread:
            more = self.replies.read(2**20)
            assert more, "Chromium has quit"
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        self.events.append(message := json.loads(message))
        return message

    def call(self, method, **params):
        command = {"id": 1, "method": method, "params": params, **self.session}
        self.commands.write(json.dumps(command).encode() + b"\0")
        while "id" not in (reply := self._receive()):
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    @contextmanager
    def _loading(self):
        self.events.clear()
        yield
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def open(self, file, *, width=1100, media="screen", scheme="light"):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", media=media, features=features)
        with self._loading():
            self.call("Page.navigate", url=file.absolute().as_uri())

    def value(self, expression):
        """`all(css)` lists the elements that match."""
        code = f"(all => {expression})(css => [...document.querySelectorAll(css)])"
        reply = self.call(
            "Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def follow(self, text):
        with self._loading():
            self.value(f"all('a').find(a => a.textContent == {json.dumps(text)}).click()")

    def box(self, css):
        """Its left, top, width and height in the window, once it is scrolled into view."""
        element = f"all({json.dumps(css)})[0]"
        self.value(f"{element}.scrollIntoView({{block: 'center'}})")
        self.value("new Promise(go => requestAnimationFrame(() => requestAnimationFrame(go)))")
        box = self.value(f"{element}.getBoundingClientRect().toJSON()")
        return box["x"], box["y"], box["width"], box["height"]

    def tooltip_at(self, x, y):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        return self.value("all('#tooltip:not([hidden])')[0]?.textContent")

    def screenshot(self, **options):
        data = self.call("Page.captureScreenshot", **options)["data"]
        return Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB")

    def printed(self):
        """As a PDF, with a browser's defaults: no backgrounds."""
        return base64.b64decode(self.call("Page.printToPDF")["data"])
