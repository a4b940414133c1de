"""Headless Chromium, driven over the WebDriver protocol."""

import os
import re
import shutil
import subprocess
import time
from base64 import b64decode
from contextlib import contextmanager

import httpx

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
TAB, ENTER, LEFT = "\ue004", "\ue007", "\ue012"
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,1200",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


class Browser:
    def __init__(self, client, profile):
        self._client, self._session = client, "/session"
        wanted = {
            "goog:chromeOptions": {
                "binary": CHROMIUM,
                "args": [*FLAGS, f"--user-data-dir={profile}"],
            },
            "goog:loggingPrefs": {"browser": "ALL"},
        }
        self._session += "/" + self.post("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def post(self, path, **body):
        response = self._client.post(self._session + path, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def open(self, url):
        self.post("/url", url="about:blank")
        self.console()
        self.post("/url", url=url)

    def value(self, expression, *arguments):
        return self.post("/execute/sync", script=f"return {expression}", args=arguments)

    def texts(self, selector):
        script = "[...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return self.value(script, selector)

    def rows(self, selector):
        """A table's body, as a dict from heading to text for each row."""
        script = """[...document.querySelectorAll(`${arguments[0]} tr`)]
            .map((row) => [...row.cells].map((cell) => cell.textContent.trim()))"""
        head, *body = self.value(script, selector)
        return [dict(zip(head, row, strict=True)) for row in body]

    def box(self, selector):
        return self.value("document.querySelector(arguments[0]).getBoundingClientRect()", selector)

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, (self.texts("body > :not(script)"), self.console())
            time.sleep(0.03)

    def wait_for(self, selector, text):
        self.until(lambda: any(text in each for each in self.texts(selector)))

    def hover(self, selector, share=0.5):
        self._point(selector, [(share, None)], "mouse")

    def click(self, selector, share=0.5, pointer="mouse"):
        self.drag(selector, share, share, pointer)

    def drag(self, selector, start, end, pointer="mouse"):
        """With a real mouse or finger, between two shares of the element's width."""
        self._point(selector, [(start, "pointerDown"), (end, "pointerUp")], pointer)

    def _point(self, selector, moves, pointer):
        self.value(
            "document.querySelector(arguments[0]).scrollIntoView({block: 'center'})", selector
        )
        box, steps = self.box(selector), []
        for share, act in moves:
            x, y = round(box["left"] + share * box["width"]), round(box["top"] + box["height"] / 2)
            steps.append({"type": "pointerMove", "x": x, "y": y, "duration": 0})
            steps += [{"type": act, "button": 0}] if act else []
        device = {"type": "pointer", "id": pointer, "parameters": {"pointerType": pointer}}
        self.post("/actions", actions=[device | {"actions": steps}])

    def press(self, keys):
        steps = [{"type": act, "value": key} for key in keys for act in ("keyDown", "keyUp")]
        self.post("/actions", actions=[{"type": "key", "id": "keyboard", "actions": steps}])

    @contextmanager
    def as_phone(self):
        def emulate(command, **settings):
            self.post("/goog/cdp/execute", cmd=f"Emulation.{command}", params=settings)

        emulate("setDeviceMetricsOverride", width=360, height=740, deviceScaleFactor=1, mobile=True)
        try:
            yield
        finally:
            emulate("clearDeviceMetricsOverride")

    def console(self):
        """What the page logged since the last call, with errors and breaches of its policy."""
        return [entry["message"] for entry in self.post("/se/log", type="browser")]

    def screenshot(self):
        return b64decode(self._client.get(self._session + "/screenshot").json()["value"])

    def quit(self):
        self._client.delete(self._session)


@contextmanager
def chromium(profile):
    with subprocess.Popen([DRIVER, "--port=0"], stdout=subprocess.PIPE, text=True) as driver:
        try:
            found = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
            url = f"http://127.0.0.1:{next(filter(None, found))[1]}"
            with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
                browser = Browser(client, profile)
                try:
                    yield browser
                finally:
                    browser.quit()
        finally:
            driver.terminate()
