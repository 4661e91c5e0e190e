"""The status page, in Chromium."""

import re
import urllib.error
import urllib.request

import pytest
import torch.nn.functional as F
from browsers import chromium
from commands import succeed, wait_until
from labs import Lab
from playwright.sync_api import expect
from toys import mlp, points

import oxteam
from oxteam.team.auth import credentials

MARKUP = "<img src=x onerror=document.title='run'>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def address(lab):
    return wait_until(lambda: re.findall(r"Status page: (\S+)", lab.log("boss")))[-1]


def test_the_page_follows_machines_jobs_and_a_training(browser, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with Lab(tmp_path) as lab, browser.new_page(viewport={"width": 1100, "height": 900}) as page:
        lab.lead()
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(home := address(lab))
        assert home.startswith("http://127.0.0.1:")
        expect(page.locator("#join")).to_contain_text("oxteam join oxteam1")
        lab.invite.write_text(page.locator("#join").inner_text())
        lab.join("ann")
        expect(page.locator("#machines tr", has_text="ann")).to_contain_text("idle")

        jobs = lab.queue()
        jobs.finish(jobs.add("sh", "-c", f'echo "{MARKUP}"; exit 1', name=MARKUP))
        jobs.add("python", "large.py", cores=99)
        expect(page.locator("#jobs tr", has_text="failed")).to_contain_text(f": {MARKUP}")
        expect(page.locator("#jobs tr", has_text="queued")).to_contain_text("waits for 1 machine with 99 cores")

        def look(run):
            if run.step == 150:
                expect(page.locator("#runs h3")).to_contain_text("running · epoch 75 of 80, step 150 of 160")
                # Either may have been left out by now, as so small a model hardly repays a second worker.
                expect(page.locator("#runs table td").first).to_have_text(re.compile("|".join(run.result.samples)))
                assert len(page.locator("#runs polyline").get_attribute("points").split()) == 150
                page.screenshot(path=tmp_path / "page.png", full_page=True)

        with oxteam.Team.connect(lab.invite) as team:
            oxteam.fit(mlp(), points(128), loss=F.cross_entropy, epochs=80, callbacks=[look], team=team, progress=False)
        expect(page.locator("#runs h3")).to_contain_text("ended · epoch 80")
        assert not errors and not page.locator("img").count() and all(url.startswith(home) for url in asked)

        lab.kill("boss")
        expect(page.locator("#connection")).to_contain_text("does not answer")
        lab.lead()
        expect(page.locator("#connection")).to_have_text("live")


def test_a_shared_page_needs_tls_and_its_token(browser, tmp_path):
    with Lab(tmp_path) as lab, browser.new_page(ignore_https_errors=True) as page:
        lab.lead("--no-work", "--share-page")
        page.goto(home := address(lab))
        assert home.startswith("https://")
        expect(page.locator("#team")).to_have_text("Team boss")
        for guess in ("state.json", "0" * 32 + "/state.json", ""):
            assert page.goto(f"{home[:-33]}{guess}").status == 403
        lab.queue()  # enrols this machine, which then knows the address
        succeed("revoke", credentials.machine_name(), env=lab.home("boss"))
        assert page.goto(home).status == 403
        assert page.goto(wait_until(lambda: address(lab) != home and address(lab))).status == 200
        with pytest.raises((urllib.error.URLError, ConnectionError)):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(home.replace("https", "http"), timeout=5)
