import re
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from fastapi import FastAPI

from fedcore.errors import InvalidInput
from fedcore_adapters.dashboard import Dashboard, command
from fedcore_adapters.http import Credentials
from tests.adapters.dashboard.runs import TOKEN, client_of, summary, watching

ROUTES = ("", "summary", "events")


async def statuses(dashboard, method="GET", **options):
    host = FastAPI()
    host.mount("/any/prefix", dashboard)
    base = "http://127.0.0.1/any/prefix/"
    async with httpx.AsyncClient(transport=httpx.ASGITransport(host), base_url=base) as client:
        return {(await client.request(method, route, **options)).status_code for route in ROUTES}


@pytest.mark.anyio
async def test_mounted_with_a_token_every_route_needs_it(finished):
    dashboard = Dashboard(finished, token=TOKEN)
    assert await statuses(dashboard) == await statuses(dashboard, auth=("", "wrong")) == {401}
    assert await statuses(dashboard, auth=("anyone", TOKEN)) == {200}
    assert await statuses(dashboard, headers={"authorization": f"Bearer {TOKEN}"}) == {200}
    assert await statuses(dashboard, "POST", auth=("", TOKEN)) == {403}


@pytest.mark.anyio
async def test_mounted_without_a_token_it_is_shut_unless_the_host_guards_it(finished):
    assert await statuses(Dashboard(finished)) == {403}
    assert await statuses(Dashboard(finished, host_guards=True)) == {200}


def test_a_site_may_not_watch(finished):
    with watching(finished) as client:
        for auth, status in ((None, 401), (("", "a-site-token"), 403)):
            assert {client.get(route, auth=auth).status_code for route in ROUTES} == {status}


def test_the_command_serves_on_loopback_behind_a_token_that_it_does_not_print(finished):
    argv = [sys.executable, "-m", "fedcore", "dashboard", str(finished)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            printed = process.stdout.readline() + process.stdout.readline()
            url = re.search(r"http://127\.0\.0\.1:\d+", printed)[0]
            file = Path(re.search(r"is in (.+)", printed)[1])
            assert file.stat().st_mode & 0o077 == 0
            with client_of(url, token := file.read_text().strip()) as client:
                assert "<!doctype html>" in client.get("/", follow_redirects=True).text
                assert client.get("/watch/summary").json()["completed"] == 3
                assert {client.get(f"/watch/{r}", auth=None).status_code for r in ROUTES} == {401}
        finally:
            process.send_signal(signal.SIGTERM)
        assert token not in printed + process.stdout.read()
    assert (process.returncode, file.exists()) == (130, False)


def test_the_command_takes_credentials_and_several_folders_and_waits(family, tmp_path, monkeypatch):
    credentials = Credentials(tmp_path / "keys")
    credentials.issue()
    token, answers = credentials.watch_token.read_text().strip(), []

    def visit(url, *_):
        with client_of(url, token, verify=ssl.create_default_context(cafile=credentials.ca)) as c:
            answers.extend(
                [url[:6], summary(c)["runs"], summary(c, run=f"{tmp_path.name}/run")["state"]]
            )
        raise KeyboardInterrupt

    folders = str(family), str(tmp_path / "run")
    monkeypatch.setattr(command, "_announce", visit)
    with pytest.raises(KeyboardInterrupt):
        command.main([*folders, "--wait", "--credentials", str(credentials.folder)])
    assert answers == ["https:", 4, "waiting"]


def test_the_command_refuses_what_it_cannot_serve(finished, tmp_path):
    (tmp_path / "empty.token").touch()
    for argv, words in (
        ([finished, tmp_path / "typo"], "does not exist"),
        ([tmp_path, "--wait"], "not a run folder"),
        ([finished, "--host", "0.0.0.0"], "--insecure"),
        ([finished, "--token-file", tmp_path / "empty.token"], "watch token must be"),
    ):
        with pytest.raises(InvalidInput, match=words):
            command.main(list(map(str, argv)))
