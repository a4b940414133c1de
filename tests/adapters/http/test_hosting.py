"""The app inside a host's service, behind nginx, and through a forward proxy."""

import os
import runpy
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import uvicorn
from fastapi import FastAPI

from fedcore import events
from fedcore.weights import weights_sha256
from fedcore_adapters.http import Credentials, Limits
from tests.adapters.http.relay import Relay
from tests.adapters.http.rig import net, simulate, until

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "fastapi_service.py"
NGINX = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{}}
http {{
  access_log access.log;
  client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate {certificate}; ssl_certificate_key {certificate};
    location /hospital/ {{ proxy_pass {upstream}/; {settings} }}
  }}
}}
"""


@pytest.fixture
def keys(tmp_path):
    credentials = Credentials(tmp_path / "keys")
    credentials.issue(sites=["east", "north"])
    return credentials


@contextmanager
def hosted(app):
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def nginx(folder, upstream, keys, settings=""):
    if NGINX is None:
        pytest.skip("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    values = {"port": port, "certificate": keys.certificate, "settings": settings}
    (folder / "nginx.conf").write_text(NGINX_CONFIG.format(upstream=upstream, **values))
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            until(lambda: accepts(port) or process.poll() is not None)
            assert process.poll() is None, (folder / "error.log").read_text()
            yield f"https://localhost:{port}/hospital"
        finally:
            process.kill()


@pytest.mark.filterwarnings("error::fedcore.FedcoreWarning")
@pytest.mark.parametrize("behind_nginx", [False, True])
def test_the_example_service_answers_while_it_trains(rig, keys, tmp_path, behind_nginx):
    example = runpy.run_path(str(EXAMPLE))
    url = service = rig.enter_context(hosted(example["create_app"](keys.folder, rounds=5)))
    if behind_nginx:
        url = rig.enter_context(nginx(tmp_path, service, keys))
    training, released, rates = threading.Event(), threading.Event(), {}

    class Held(type(example["TASK"])):
        def train(self, model, data, config, context):
            rates[context.round] = config.get("lr")
            if context.round == 3:
                training.set()
                released.wait(120)
            return super().train(model, data, config, context)

    own = {name: {"model": example["new_model"](), "data": example["site_data"]()} for name in "ab"}
    sites = [
        rig.join(f"{url}/federation", name, task=Held(), bundle=keys.bundle(name), **settings)
        for name, settings in zip(("east", "north"), own.values(), strict=True)
    ]
    with httpx.Client(base_url=service, trust_env=False, timeout=60) as http:
        assert training.wait(120)
        until(lambda: http.get("/status").json()["round"] == 2)
        assert http.get("/status").json()["sites"] == ["east", "north"]
        assert http.post("/predict", json=[2, -2]).json() == {"first_is_larger": True}
        assert http.post("/predict", json=[-2, 2]).json() == {"first_is_larger": False}
        assert http.put("/sites/west").status_code == http.put("/rate/-1").status_code == 422
        keys.issue(sites=["west"])
        assert http.put("/sites/west").json() == http.put("/rate/0.2").json() == {"from_round": 4}
        late = {"task": Held(), "bundle": keys.bundle("west"), **own["a"]}
        sites.append(rig.join(f"{url}/federation", "west", **late))
        released.set()
        assert [site.result().rounds for site in sites] == [5, 5, 5]
        assert rates == {1: None, 2: None, 3: None, 4: 0.2, 5: 0.2}
        until(lambda: http.get("/status").json()["finished"])
        assert http.get("/status").json()["metrics"]["test"]["accuracy"] > 0.85
        assert http.post("/predict", json=[2, -2]).json() == {"first_is_larger": True}


@pytest.mark.parametrize(
    ("settings", "limits"),
    [("", Limits()), ("client_max_body_size 600k; proxy_read_timeout 1s;", Limits(body=4 << 20))],
    ids=["as installed", "strict"],
)
def test_a_model_larger_than_nginx_allows_a_body_passes_it(rig, keys, tmp_path, settings, limits):
    run = {"model": net(60_000), "rounds": 2}
    coordinator, app = rig.coordinator(tokens=keys.tokens, limits=limits), FastAPI()
    app.mount("/a/b", coordinator.app)
    url = rig.enter_context(nginx(tmp_path, rig.enter_context(hosted(app)), keys, settings))
    site = rig.join(f"{url}/a/b", "east", bundle=keys.bundle("east"), model=run["model"])
    if settings:
        until(lambda: " 504 " in (tmp_path / "access.log").read_text())
    result = rig.start(coordinator, ["east"], **run).result()
    assert min(event.bytes for event in result.store.events(events.UpdateAccepted)) > 1 << 20
    assert weights_sha256(site.result().weights) == weights_sha256(
        simulate(["east"], **run).weights
    )
    assert (" 413 " in (tmp_path / "access.log").read_text()) == bool(settings)


def test_a_site_goes_through_a_forward_proxy_which_sees_no_token(rig, keys):
    coordinator = rig.coordinator(tokens=keys.tokens)
    url = rig.serve(coordinator, certificate=keys.certificate)
    proxy = rig.enter_context(Relay(url, tunnel=True))
    site = rig.join(url, "east", bundle=keys.bundle("east"), proxy=proxy.url)
    rig.start(coordinator, ["east"]).result()
    assert site.result().rounds == 3
    assert proxy.tunnels[0].startswith(b"CONNECT 127.0.0.1:")
    assert b"bearer" not in b"".join(proxy.tunnels).lower()
