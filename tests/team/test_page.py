"""The status page, in Chromium."""

import re
import urllib.error
import urllib.request

import pytest
import torch.nn.functional as F
from browsers import chromium
from commands import wait_until
from labs import Lab
from playwright.sync_api import expect
from toys import mlp
from workloads import Heavy

import oxteam
from oxteam.team.auth import credentials

MARKUP = "<img src=x onerror=document.title='run'>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def address(lab):
    return wait_until(lambda: re.findall(r"Status page: (\S+)", lab.log("boss")))[-1]


@pytest.mark.slow
def test_the_page_follows_machines_jobs_and_a_training(browser, lab, team, jobs, tmp_path, monkeypatch):
    with browser.new_page(viewport={"width": 1100, "height": 900}) as page:
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(home := address(lab))
        assert home.startswith("http://127.0.0.1:")
        expect(page.locator("#join")).to_contain_text("oxteam join oxteam1")
        monkeypatch.setattr(lab, "invite", tmp_path / "from-the-page")
        lab.invite.write_text(page.locator("#join").inner_text())
        with lab.joined("newcomer"):
            expect(page.locator("#machines tr", has_text="newcomer")).to_contain_text("idle")

        jobs.finish(jobs.add("sh", "-c", f'echo "{MARKUP}"; exit 1', name=MARKUP))
        jobs.add("python", "large.py", cores=99)
        expect(page.locator("#jobs tr", has_text="failed")).to_contain_text(f": {MARKUP}")
        expect(page.locator("#jobs tr", has_text="queued")).to_contain_text("waits for 1 machine with 99 cores")

        title, latest = page.locator("#runs h3").first, page.locator("#runs .run").first

        def look(run):
            if run.step == 14:
                expect(title).to_contain_text("running · epoch 7 of 8, step 14 of 16")
                assert sorted(latest.locator("td:first-child").all_inner_texts()) == ["ann", "boss"]
                assert len(latest.locator("polyline").get_attribute("points").split()) == 14
                page.screenshot(path=tmp_path / "page.png", full_page=True)

        settings = {"epochs": 8, "batch_size": 32, "slice_size": 8, "callbacks": [look], "progress": False}
        oxteam.fit(mlp(), Heavy(64, 0.01), loss=F.cross_entropy, team=team, **settings)
        expect(title).to_contain_text("ended · epoch 8 of 8")
        assert not errors and not page.locator("img").count() and all(url.startswith(home) for url in asked)


@pytest.mark.slow
def test_the_page_outlives_a_restart_of_the_leader(browser, tmp_path):
    with Lab(tmp_path) as lab, browser.new_page() as page:
        lab.lead("--no-work")
        page.goto(address(lab))
        expect(page.locator("#connection")).to_have_text("live")
        lab.kill("boss")
        expect(page.locator("#connection")).to_contain_text("does not answer")
        lab.lead("--no-work")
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
        lab.invoke("boss", "revoke", credentials.machine_name())
        assert page.goto(home).status == 403
        assert page.goto(wait_until(lambda: address(lab) != home and address(lab))).status == 200
        with pytest.raises((urllib.error.URLError, ConnectionError)):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(home.replace("https", "http"), timeout=5)
