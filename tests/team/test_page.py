"""The status page, in Chromium."""

import os
import re
import signal
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from threading import Event, Semaphore

import numpy as np
import pytest
import torch.nn.functional as F
from browsers import chromium
from commands import started, wait_until
from labs import FOR_EVER, Lab
from playwright.sync_api import expect
from toys import mlp, points
from workloads import Heavy

import oxteam
from oxteam.team.auth import credentials
from oxteam.team.page.history import History
from oxteam.vision import run_setup

MARKUP = "<img src=x onerror=document.title='run'>"
DESKTOP, PHONE = {"width": 1100, "height": 900}, {"width": 375, "height": 700}
SHOWN_FOR_EVER = """
import pathlib, signal, sys, oxteam
from oxteam.team.team import handle_of
with handle_of(oxteam.Team.connect(sys.argv[1])).showing(pathlib.Path("long")):
    signal.pause()
"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def address(lab):
    return wait_until(lambda: re.findall(r"Status page: (\S+)", lab.log("boss")))[-1]


@pytest.fixture
def page(browser, lab):
    """The shared lab's page. It must have no error, run no user's markup, and ask nobody else for anything."""
    with browser.new_context(viewport=DESKTOP, permissions=["clipboard-read", "clipboard-write"]) as context:
        page, asked, errors = context.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(home := address(lab).rstrip("/"))
        yield page
        assert home.startswith("http://127.0.0.1:") and all(url.startswith(home) for url in asked)
        assert not errors and not page.locator("img").count()


def look_at(page, picture):
    """At both widths, nothing may stick out sideways."""
    for name, size in {"phone": PHONE, "desktop": DESKTOP}.items():
        page.set_viewport_size(size)
        page.screenshot(path=f"{picture}-{name}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]


def run_named(page, name):
    return page.locator(".run", has=page.get_by_text(name, exact=True)).first


@pytest.mark.slow
def test_a_machine_joins_by_the_line_that_the_keyboard_copies(page, lab, tmp_path, monkeypatch):
    expect(page.locator("#expiry")).to_contain_text("It works until")
    page.get_by_label("Copy the join line").press("Enter")
    expect(page.get_by_label("Copy the join line")).to_have_text("Copied")
    monkeypatch.setattr(lab, "invite", tmp_path / "from-the-page")
    lab.invite.write_text(page.evaluate("navigator.clipboard.readText()"))
    with lab.joined("newcomer"):
        expect(row := page.locator("#machines tr", has_text="newcomer")).to_contain_text("idle")
    expect(row).to_contain_text("last seen")


@pytest.mark.slow
def test_jobs_are_listed_by_their_end_with_logs_and_a_selection_lasts(page, jobs, tmp_path):
    os.mkfifo(go := tmp_path / "go")
    long = jobs.add("sh", "-c", f'cat "{go}"; echo "{MARKUP}"; exit 1', name=MARKUP)
    row = page.locator(f'#jobs tr[data-key="{long}"]')
    row.locator("code").select_text()
    selected = page.evaluate("getSelection().toString()")
    jobs.add("python", "large.py", cores=99)
    expect(page.locator("#jobs tr", has_text="queued")).to_contain_text("waits for 1 machine with 99 cores")
    last = [jobs.finish(jobs.add("true"))[0]["id"] for _ in range(21)][-1]
    expect(page.locator(f'#jobs tr[data-key="{last}"]')).to_contain_text("done")
    assert page.evaluate("getSelection().toString()") == selected and "<img src=x" in selected

    go.write_text("")
    expect(row).to_contain_text(f"it exited with 1 on {jobs.finish(long)[0]['machines'][0]}: {MARKUP}")
    expect(page.locator("#jobs tbody tr", has=page.locator("time")).first).to_have_attribute("data-key", str(long))
    look_at(page, tmp_path / "jobs")
    row.get_by_role("link").press("Enter")
    expect(page.locator("pre")).to_have_text(MARKUP)


@pytest.mark.slow
def test_a_training_shows_as_it_waits_runs_and_finishes(page, team, jobs, tmp_path):
    holders = [jobs.add(*FOR_EVER) for _ in range(2)]
    for holder in holders:
        jobs.wait_for_output(holder, "started")
    shown, reached, go_on = run_named(page, "weeds"), {4: Event(), 30: Event()}, Semaphore(0)

    def pause(run):
        if run.step in reached:
            reached[run.step].set()
            assert go_on.acquire(timeout=60)

    data = {"validation": points(8), "metrics": {"ones": lambda outputs, targets: 0.25}, "out": tmp_path / "weeds"}
    settings = {"epochs": 16, "batch_size": 32, "slice_size": 8, "callbacks": [pause], "progress": False}
    with ThreadPoolExecutor() as meanwhile:
        fitting = meanwhile.submit(
            oxteam.fit, mlp(), Heavy(64, 0.01), loss=F.cross_entropy, team=team, **data, **settings
        )
        expect(shown).to_contain_text("waiting · every machine is busy")
        expect(shown).to_contain_text(re.compile(f"Sequential · .*{re.escape(str(tmp_path))}"))
        jobs.cancel(holders[0])
        reached[4].wait()
        expect(shown).to_contain_text(re.compile(r"running · epoch 2 of 16, step 4 of 32, loss \S+ · 0:00:\d\d left"))
        expect(shown).to_contain_text(f"{jobs.shown(holders[1])['machines'][0]} is left out: it is busy with jobs")
        expect(shown).to_contain_text("ones 0.2500")
        assert shown.locator("> progress").evaluate("bar => bar.position") == 4 / 32
        assert len(shown.locator("polyline").get_attribute("points").split()) == 4
        look_at(page, tmp_path / "running")
        jobs.cancel(holders[1])
        go_on.release(2)
        result = fitting.result()
    expect(shown).to_contain_text(re.compile(r"finished at .* 32 steps, loss .* val_ones 0.2500"))
    shown.locator("summary").press("Enter")
    for name, samples in result.samples.items():
        expect(shown.locator("tr", has_text=name)).to_contain_text(f"{int(100 * samples / 1024 + 0.5)}%")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "words"),
    [(ValueError(MARKUP), f"failed at .* ValueError: {MARKUP}"), (KeyboardInterrupt(), "stopped at .* interrupted")],
)
def test_a_training_that_ends_badly_says_how(page, team, tmp_path, error, words):
    def fail(run):
        raise error

    with pytest.raises(type(error)):
        oxteam.fit(mlp(), points(64), loss=F.cross_entropy, team=team, callbacks=[fail], out=tmp_path, progress=False)
    expect(run_named(page, tmp_path.name)).to_contain_text(re.compile(words))


@pytest.mark.slow
def test_photographs_show_as_they_are_prepared_and_each_fold_has_its_own_entry(
    page, team, photos, tmp_path, monkeypatch
):
    def prepare(*arguments):
        expect(run_named(page, "folded")).to_contain_text("preparing")
        return run_setup.prepare(*arguments)

    monkeypatch.setattr("oxteam.vision.api.prepare", prepare)
    tiny = {"model": "test_resnet", "pretrained": False, "image_size": 32, "batch_size": 16, "epochs": 1}
    oxteam.vision.train(photos, out=tmp_path / "folded", folds=2, team=team, **tiny)
    expect(run_named(page, "folded")).to_contain_text(re.compile("finished .* the mean of 2 folds.*test_resnet"))
    for fold in (1, 2):
        own = page.locator(".run", has_text=re.compile(f"folded, fold {fold} on .* finished .* Accuracy"))
        expect(own.first.locator("polyline")).to_be_attached()
    look_at(page, tmp_path / "ended")


@pytest.mark.slow
def test_silence_shows_and_the_history_outlives_a_restart(browser, tmp_path):
    with Lab(tmp_path, queue_tick=0.2) as lab, browser.new_page() as page:
        lab.lead("--no-work")
        lab.join("ann")
        page.goto(address(lab))
        expect(page.locator("#machines")).to_contain_text("idle")
        with started([sys.executable, "-c", SHOWN_FOR_EVER, lab.invite], env=lab.home("boss")) as driver:
            expect(shown := run_named(page, "long")).to_contain_text("preparing")
            driver.send_signal(signal.SIGSTOP)
            expect(shown).to_contain_text("no news for")
            expect(shown).to_have_css("filter", "grayscale(1)")
        expect(shown).to_contain_text(re.compile("stopped at .* Its program was killed"))
        wait_until(lambda: "killed" in (tmp_path / "boss/leader/history.json").read_text())
        lab.kill("ann")
        lab.kill("boss")
        expect(page.locator("#connection")).to_contain_text("does not answer; trying again · shown as of")
        expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
        lab.lead("--no-work")
        expect(page.locator("#connection")).to_have_text("live")
        expect(shown).to_contain_text("Its program was killed")
        expect(page.locator("#machines tr", has_text="ann")).to_contain_text("gone")
        lab.invoke("boss", "revoke", "ann")
        expect(page.locator("#connection")).to_contain_text("this link has changed")
        expect(page.locator("#join")).to_be_hidden()


@pytest.mark.parametrize("scheme", [0, 1], ids=["light", "dark"])
def test_every_colour_of_text_is_readable(scheme):
    def luminance(colour):
        channels = np.array([*bytes.fromhex(colour if len(colour) == 6 else "".join(2 * c for c in colour))]) / 255
        linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    palette = re.findall(r":root {(.*)}", resources.files("oxteam.team.page").joinpath("page.css").read_text())[scheme]
    colours = {name: luminance(colour) for name, colour in re.findall(r"--(?!line)(\w+): #(\w+)", palette)}
    page = colours.pop("page")
    assert len(colours) == 6 and all(max(each / page, page / each) >= 4.5 for each in colours.values())


def test_a_damaged_history_is_set_aside(tmp_path, capsys):
    (tmp_path / "history.json").write_text('{"version": 1, "ru')
    assert History(tmp_path).runs == {} and "history.json is damaged" in capsys.readouterr().err
    assert (tmp_path / "history.damaged").exists()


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
