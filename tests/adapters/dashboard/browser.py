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

    def wait_for(self, selector, text):
        deadline = time.monotonic() + 120
        while not any(text in each for each in self.texts(selector)):
            assert time.monotonic() < deadline, (self.texts(selector), self.console())
            time.sleep(0.1)

    def drag(self, selector, start=0.5, end=0.5):
        """With a real pointer, between two shares of the element's width. By default, a click."""
        box = self.value("document.querySelector(arguments[0]).getBoundingClientRect()", selector)
        y = round(box["top"] + box["height"] / 2)
        steps = []
        for share, act in ((start, "pointerDown"), (end, "pointerUp")):
            x = round(box["left"] + share * box["width"])
            steps += [{"type": "pointerMove", "x": x, "y": y}, {"type": act, "button": 0}]
        self.post("/actions", actions=[{"type": "pointer", "id": "mouse", "actions": steps}])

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
