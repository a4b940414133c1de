"""The credentials folder, and TLS with what is in it."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import httpx
import pytest
from cryptography import x509
from starlette.responses import PlainTextResponse

from fedcore import events
from fedcore.cli import main
from fedcore.errors import InvalidInput, NewerFormat
from fedcore_adapters.http import Coordinator, Credentials, server
from fedcore_adapters.http.tls import Bundle
from tests.adapters.http.rig import until


def make(folder, *flags):
    return main(["credentials", str(folder), *flags])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


@pytest.fixture
def keys(tmp_path):
    hosts = ["--hosts", "fl.example.org", "münchen.example", "192.0.2.7", "2001:db8::7"]
    assert make(tmp_path / "keys", "--sites", "east", "north", *hosts) == 0
    return Credentials(tmp_path / "keys")


def test_the_certificate_has_every_name_and_tokens_lie_only_in_their_own_files(capsys, keys):
    certificate = x509.load_pem_x509_certificate(keys.certificate.read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {"fl.example.org", "xn--mnchen-3ya.example"} < set(
        names.get_values_for_type(x509.DNSName)
    )
    assert {*map(ip_address, ["192.0.2.7", "2001:db8::7"])} < {name.value for name in names}
    files, printed = contents(keys.folder), capsys.readouterr().out
    secrets = {
        keys.bundle(name): Bundle.read(keys.bundle(name)).token for name in ("east", "north")
    }
    for home, token in {**secrets, keys.watch_token: keys.watch_token.read_text().strip()}.items():
        assert [path for path, data in files.items() if token.encode() in data] == [home]
        assert token not in printed
    assert "east.pem" in printed
    assert {path.stat().st_mode & 0o077 for path in files} == {0}


@pytest.mark.parametrize(
    "flags",
    [
        ["--sites", "east"],
        ["--sites", "East"],
        ["--sites", "new", "../outside"],
        ["--sites", "new", "new"],
        ["--sites", "new", "--hosts", "host:8443"],
        ["--sites", "new", "--days", "0"],
        ["--revoke", "east", "nobody"],
        [],
    ],
)
def test_a_bad_request_changes_nothing(keys, flags):
    before = contents(keys.folder)
    assert make(keys.folder, *flags) == 2
    assert contents(keys.folder) == before


@pytest.mark.parametrize("setting", ["sites", "hosts"])
def test_one_name_is_not_taken_for_a_list_of_its_letters(keys, setting):
    before = contents(keys.folder)
    with pytest.raises(InvalidInput, match=rf"{setting}= takes a list"):
        keys.issue(**{setting: "hub"})
    assert contents(keys.folder) == before


def test_sites_added_at_once_are_all_kept(keys, rig):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: keys.issue(sites=[name]), "abcd"))
    assert sorted(rig.coordinator(tokens=keys.tokens).sites) == [*"abcd", "east", "north"]


def test_a_bundle_survives_mail_from_windows_and_a_newer_one_is_named(keys, rig):
    path = keys.bundle("east")
    bundle = Bundle.read(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    coordinator = rig.coordinator(tokens=keys.tokens)
    site = rig.join(rig.serve(coordinator, certificate=keys.certificate), "east", bundle=path)
    rig.start(coordinator, ["east"], rounds=1)
    assert site.result().client == "east"
    assert bundle.token not in repr(bundle)
    path.write_text("fedcore bundle 2\n")
    with pytest.raises(NewerFormat):
        Bundle.read(path)
    with pytest.raises(InvalidInput, match="not a site's bundle"):
        Bundle.read(keys.ca)


def test_a_site_trusts_only_its_own_coordinator(keys, rig, tmp_path):
    (other := Credentials(tmp_path / "other")).issue()
    coordinator, bundle = rig.coordinator(tokens=keys.tokens), keys.bundle("east")
    for wrong in (other.certificate, keys.bundle("north")):
        with pytest.raises(InvalidInput, match=r"TLS with .* failed"):
            rig.join(rig.serve(coordinator, certificate=wrong), "east", bundle=bundle).result()
    elsewhere = rig.serve(coordinator, host="127.0.0.2", certificate=keys.certificate)
    with pytest.raises(InvalidInput, match="mismatch"):
        rig.join(elsewhere, "east", bundle=bundle).result()


def test_mutual_tls_refuses_every_site_if_the_server_withholds_the_certificate(
    keys, rig, monkeypatch
):
    monkeypatch.setattr(server, "_guarded", lambda limits, mutual: server.H11Protocol)
    coordinator = rig.coordinator(tokens=keys.tokens)
    url = rig.serve(coordinator, certificate=keys.certificate, client_ca=keys.ca)
    with pytest.raises(InvalidInput, match="own client certificate is required"):
        rig.join(url, "east", bundle=keys.bundle("east")).result()


def test_mutual_tls_ties_a_token_to_its_sites_certificate(keys, rig):
    coordinator = rig.coordinator(tokens=keys.tokens, watcher=PlainTextResponse("the page"))
    url = rig.serve(coordinator, certificate=keys.certificate, client_ca=keys.ca)

    def call(method, path, token, certificate=None):
        tls = ssl.create_default_context(cafile=keys.ca)
        tls.verify_flags |= ssl.VERIFY_X509_STRICT
        if certificate:
            tls.load_cert_chain(certificate)
        with httpx.Client(verify=tls, trust_env=False, timeout=60) as http:
            return http.request(method, url + path, auth=("", token)).status_code

    east = Bundle.read(keys.bundle("east")).token
    assert call("POST", "/v1/leave", east) == 403
    assert call("POST", "/v1/leave", east, keys.bundle("north")) == 403
    assert call("POST", "/v1/leave", east, keys.bundle("east")) == 428
    watch = keys.watch_token.read_text().strip()
    assert call("GET", "/watch/", watch) == 200
    assert make(keys.folder, "--renew-watch") == 0
    until(lambda: call("GET", "/watch/", watch) == 401)
    assert call("GET", "/watch/", keys.watch_token.read_text().strip()) == 200


def test_the_command_revokes_a_site_during_a_run_and_lets_it_back_in(keys, rig):
    coordinator = rig.coordinator(tokens=keys.tokens)
    url = rig.serve(coordinator, certificate=keys.certificate)
    run = rig.start(coordinator, ["east", "north"], rounds=1)
    east = rig.join(url, "east", bundle=keys.bundle("east"))
    until(coordinator.connected)
    assert make(keys.folder, "--revoke", "east") == 0
    until(lambda: not coordinator.connected())
    rig.join(url, "north", bundle=keys.bundle("north"))
    assert "north" in [event.client for event in run.result().store.events(events.UpdateAccepted)]
    with pytest.raises(InvalidInput, match="revoked"):
        east.result()
    assert make(keys.folder, "--sites", "east") == 0
    until(lambda: coordinator._tokens.caller_of(Bundle.read(keys.bundle("east")).token))


def test_a_damaged_token_file_locks_no_one_out_or_in(keys, rig, caplog):
    coordinator = rig.coordinator(tokens=keys.tokens)
    token = Bundle.read(keys.bundle("east")).token
    keys.tokens.write_text("{")
    with httpx.Client(base_url=rig.serve(coordinator), trust_env=False, timeout=60) as http:
        until(lambda: http.post("/v1/leave").status_code == 401 and "as they were" in caplog.text)
        assert http.post("/v1/leave", auth=("", token)).status_code == 428


@pytest.mark.parametrize("slip", ["not a token", "east's"])
def test_a_bad_entry_shuts_out_only_its_site_and_only_until_it_is_mended(keys, caplog, slip):
    def admitted():
        tokens = (Bundle.read(path).token for path in (keys.folder / "sites").iterdir())
        return {holder.client for holder in map(token_store.caller_of, tokens) if holder}

    token_store, filed = Coordinator(keys.tokens)._tokens, json.loads(keys.tokens.read_text())
    sites, sound = filed["sites"], filed["sites"]["north"]
    sites["north"] = sites["east"] if slip == "east's" else slip
    keys.tokens.write_text(json.dumps(filed))
    keys.issue(sites=["south"])
    until(lambda: admitted() == {"east", "south"})
    assert "The token of 'north'" in caplog.text
    with pytest.raises(InvalidInput, match="The token of 'north'"):
        Coordinator(keys.tokens)
    filed = json.loads(keys.tokens.read_text())
    filed["sites"]["north"] = sound
    keys.tokens.write_text(json.dumps(filed))
    until(lambda: admitted() == {"east", "north", "south"})


def test_a_watch_token_that_is_refused_leaves_the_old_one(keys):
    coordinator = Coordinator(keys.tokens)
    with pytest.raises(InvalidInput, match="also that of 'east'"):
        coordinator.set_watch_token(Bundle.read(keys.bundle("east")).token)
    assert coordinator._tokens.caller_of(keys.watch_token.read_text().strip()) is not None
