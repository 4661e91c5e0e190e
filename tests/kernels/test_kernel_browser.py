"""Chromium as a worker, and what its token does and does not allow."""

import asyncio
import datetime
import json
import re
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from browsers import chromium
from commands import refusal, succeed, wait_until
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from kernel_tools import churn, churned, example
from labs import Lab
from playwright.sync_api import expect
from random_kernels import generated
from tornado.httpclient import AsyncHTTPClient, HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

import oxteam
from oxteam import UserError, kernel, tls
from oxteam.team.auth import credentials

SEEDS = np.arange(301) * 7


@pytest.fixture
def browser():
    """For one test, as Playwright holds this thread's event loop."""
    with chromium("--enable-unsafe-webgpu") as browser:
        yield browser


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.lead("--no-work")
        yield lab


@pytest.fixture
def team(lab):
    with oxteam.Team.connect(lab.invite) as team:
        yield team


def link(lab):
    return wait_until(lambda: re.findall(r"kernels, open: (\S+)", lab.log("boss")))[-1]


@pytest.fixture
def tab(browser, lab):
    with browser.new_page(ignore_https_errors=True, viewport={"width": 420, "height": 420}) as page:
        page.goto(link(lab))
        expect(page.locator("#state")).to_have_text("waiting", timeout=60_000)
        yield page


def test_a_browser_computes_and_shows_its_work(tab, team, tmp_path):
    reports = []
    options = {"workers": 1, "spread": True, "on_progress": reports.append}
    a, b = np.random.default_rng(0).random((2, 200, 200), np.float32)
    product = example("matmul").matmul.over((200, 200), team, **options)
    for _ in range(2):
        np.testing.assert_allclose(product(a, b), a @ b, rtol=1e-5)
        assert re.fullmatch(r"browser-\d+", *reports[-1].cells)
    expect(tab.locator("#kernel")).to_have_text("matmul")
    expect(tab.locator("#cells")).to_have_text("80,000")
    assert float(tab.locator("#received").inner_text().split()[0]) <= 0.5  # b once, and a at most twice
    tab.screenshot(path=tmp_path / "worker.png")

    found = churn.over((2, 3), team, "webgpu", **options)(SEEDS, 100_000)
    np.testing.assert_array_equal(found, churned(SEEDS[:2], 3, 100_000))
    with pytest.raises(IndexError, match="index 1 is out of range for axis 0 of seeds"):
        churn.over((2, 3), team, "webgpu", **options)(SEEDS[:1], 1)

    example("matmul").matmul.over((200, 200), team, spread=True)(a.astype(float), b)
    expect(tab.locator("#note")).to_contain_text("Left out of matmul: a browser has no float64")


@pytest.mark.slow
def test_a_browser_agrees_on_generated_kernels(tab, team, tmp_path):
    reports = []
    for seed in 0, 6, 9:
        function, shape, arguments, expected = generated(seed, tmp_path)
        launch = kernel(function).over(shape, team, "webgpu", workers=1, spread=True, on_progress=reports.append)
        np.testing.assert_allclose(launch(*arguments), expected, 1e-5)
        assert re.fullmatch(r"browser-\d+", *reports[-1].cells)


@pytest.mark.slow
def test_a_browser_notices_underflow_and_survives_a_lost_device(tab, team):
    @kernel
    def halvings(at, x):
        count = 0
        while x > 0 or count < 70_000:  # long enough to pause
            x, count = x * 0.5, count + 1
        return count

    reports = []
    options = {"workers": 1, "spread": True, "precision": 32, "on_progress": reports.append}
    assert halvings.over(1, team, **options)(1.0).tolist() == [70_000]
    expect(tab.locator("#note")).to_contain_text("a browser takes floats below 1.2e-38 for zero")

    def destroy(report):
        reports.append(report)
        if len(reports) == 2:
            tab.evaluate("device.destroy()")

    found = churn.over((301, 37), team, **options | {"on_progress": destroy})(SEEDS, 20_000)
    np.testing.assert_array_equal(found, churned(SEEDS, 37, 20_000))
    assert "this machine" in reports[-1].cells


def test_closing_the_tab_mid_run_loses_nothing(tab, team):
    reports = []

    def close(report):
        reports.append(report)
        if len(reports) == 2:
            tab.close()

    found = churn.over((301, 37), team, workers=1, spread=True, on_progress=close)(SEEDS, 20_000)
    np.testing.assert_array_equal(found, churned(SEEDS, 37, 20_000))
    assert sorted(name[:7] for name in reports[-1].cells) == ["browser", "this ma"]


def test_a_browser_without_webgpu_says_so(browser, lab):
    with browser.new_page(ignore_https_errors=True) as page:
        page.add_init_script("delete Navigator.prototype.gpu")
        page.goto(link(lab))
        expect(page.locator("#note")).to_contain_text("This browser cannot help. It has no WebGPU.")
        expect(page.locator("#note")).to_contain_text("chrome://flags")


def test_a_tab_works_without_the_last_slash_and_says_when_its_link_has_changed(browser, tmp_path):
    with Lab(tmp_path) as lab, browser.new_page(ignore_https_errors=True) as page:
        lab.lead("--no-work")
        page.goto(link(lab).rstrip("/"))
        expect(page.locator("#state")).to_have_text("waiting", timeout=60_000)
        lab.queue()  # enrols this machine
        lab.invoke("boss", "revoke", credentials.machine_name())
        expect(page.locator("#note")).to_contain_text("This link has changed", timeout=60_000)


async def status_of(url, **options):
    request = HTTPRequest(url, **(options or {"validate_cert": False}))
    return (await AsyncHTTPClient().fetch(request, raise_error=False)).code


async def socket_at(link):
    socket = await websocket_connect(HTTPRequest(f"wss{link.removeprefix('https')}work", validate_cert=False))
    await socket.write_message(json.dumps({"limits": {"buffer_bytes": 2**27, "storage_buffers": 8}}))
    await socket.read_message()
    return socket


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda order: struct.pack("<I", order["ticket"]) + b"short", "wrong size"),
        (lambda order: struct.pack("<I", order["ticket"]) + bytes(order["out_bytes"]), "dropped the work"),
        (
            lambda order: struct.pack("<7I", order["ticket"], 0, 1, 9999, 0, 0, 0x6F78).ljust(
                4 + order["out_bytes"], b"\0"
            ),
            "cannot have",
        ),
        (lambda order: json.dumps({"ticket": order["ticket"], "lacking": ["../../key"]}), "keeps losing"),
        (lambda order: json.dumps({"ticket": order["ticket"], "error": "out\x1b of memory"}), "failed: out of memory"),
        (lambda order: "[not json", ""),
    ],
)
def test_what_a_browser_sends_is_checked(lab, team, answer, words, capsys):
    async def misbehave(pool):
        socket = await socket_at(link(lab))
        launch = kernel(lambda at: 2 * at[0]).over(9, team, workers=1, spread=True)
        result = asyncio.wrap_future(pool.submit(launch))
        result.add_done_callback(lambda _: socket.close())
        while message := await socket.read_message():
            if "shader" in (order := json.loads(message)):
                await socket.write_message(reply := answer(order), binary=isinstance(reply, bytes))
        return await result

    with ThreadPoolExecutor(1) as pool:
        assert asyncio.run(misbehave(pool)).tolist() == list(range(0, 18, 2))
    assert words in capsys.readouterr().err


def test_the_token_allows_computing_and_nothing_else(lab, team):
    home, status_page = link(lab), re.findall(r"Status page: (\S+)", lab.log("boss"))[-1]
    wrong = f"{home[:-33]}{status_page[-33:]}"

    async def try_all():
        assert [await status_of(url) for url in (home, home + "state.json", wrong)] == [200, 404, 403]
        assert await status_of(f"{status_page[:-33]}{home[-33:]}state.json") == 403
        with pytest.raises(HTTPClientError, match="403"):
            await socket_at(wrong)
        with pytest.raises(UserError, match="not an invite"):
            oxteam.Team.connect(home)
        socket = await socket_at(home)
        assert json.loads((await AsyncHTTPClient().fetch(status_page + "state.json")).body)["browsers"]
        await asyncio.to_thread(succeed, "revoke", credentials.machine_name(), env=lab.home("boss"))
        await AsyncHTTPClient().fetch(
            wait_until(lambda: link(lab) != home and re.findall(r"Status page: (\S+)", lab.log("boss"))[-1])
            + "state.json"
        )
        assert await socket.read_message() is None and await status_of(home) == 403

    asyncio.run(try_all())


def test_the_users_own_certificate_needs_no_warning(tmp_path, monkeypatch):
    key, name = tls.new_key(), x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "lab")])
    private, now = serialization.load_pem_private_key(key.encode(), None), datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        name, name, private.public_key(), 1, *(now + datetime.timedelta(d) for d in (-1, 1))
    )
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    (pem := tmp_path / "lab.pem").write_bytes(
        builder.sign(private, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    )
    (tmp_path / "lab.key").write_text(key)
    monkeypatch.setenv("OXTEAM_HOME", str(tmp_path))
    where = {"host": "127.0.0.1", "port": 0, "work": False}
    with oxteam.Team.lead(**where, certificate=pem, key=tmp_path / "lab.key") as team:
        assert team.browser_link.startswith("https://localhost:")
        assert asyncio.run(status_of(team.browser_link, ssl_options=ssl.create_default_context(cafile=pem))) == 200
    with oxteam.Team.lead(**where, browsers=False) as team:
        assert team.browser_link is None
        assert kernel(lambda at: 1).over(2, team, spread=True)().tolist() == [1, 1]
    assert "Both must be PEM files" in refusal("lead", "--host", "127.0.0.1", "--port", 0, "--certificate", pem)
