import base64
import html
import re
import shutil
from functools import cache
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import genbayes as gb
from genbayes import families

pytestmark = pytest.mark.slow

ALWAYS = ["verdict", "estimates", "selection", "sampler"]
CHECKS = ["width", "sensitivity", "influence"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(fit):
        fit.report(path := tmp_path_factory.mktemp("report") / "fit.html")
        return path

    return write


@pytest.fixture
def page(written):
    return lambda fit: written(fit).read_text("utf-8")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("Chromium is not installed.")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


def sections(text):
    return re.findall(r'<section id="(\w+)"', text)


def test_a_sound_loss_fit_has_every_section_but_the_predictive_check(engel_fit, page):
    text = page(engel_fit)
    assert sections(text) == [*ALWAYS, *CHECKS, "versions"]
    assert "Verdict: sound" in text
    assert f"{engel_fit.get_samples()['b'].mean():.4f}" in text
    assert "The prior matters for no parameter" in text
    assert f"numpyro {numpyro.__version__}" in text
    assert "rng_key=0" in text
    assert plt.get_fignums() == []


def test_a_strong_prior_and_an_outlier_are_pointed_out(conjugate, page):
    text = page(conjugate.fit(0.5))
    assert "The prior matters for 1 of 1 parameter" in text
    assert re.search(r"maximum</td><td><mark>5</mark>", text)


def test_a_thousand_parameters_give_a_short_page_with_the_worst_first(funnel_fit, page, written):
    text = page(funnel_fit)
    assert written(funnel_fit).stat().st_size < 5_000_000
    shown = re.findall(r'<th scope="row">(.*?)</th>', text[: text.index("<details>")])
    assert len(shown) <= 30
    assert shown[0] == funnel_fit.summary()["r_hat"].idxmax()
    verdict = html.unescape(text[: text.index('id="estimates"')])
    assert funnel_fit.notices
    assert all(notice in verdict for notice in funnel_fit.notices)


def test_names_stay_text_in_the_page_and_its_figures(awkward_fit, page):
    text = page(awkward_fit)
    for markup in (text, awkward_fit._repr_html_()):
        assert "&lt;script&gt;alert(1)" in markup
        assert not re.search("<script|<b>|<img src=x", markup)
    images = [base64.b64decode(found) for found in re.findall(r'base64,([^"]+)', text)]
    labels = {label for svg in images for label in ElementTree.fromstring(svg).itertext()}
    assert {r"$\frac{$", "<script>alert(1)</script>", "<b>$y_$</b>"} <= labels


@pytest.mark.parametrize("draws", [1, 5])
def test_very_few_draws_leave_out_the_checks(conjugate, page, draws, tmp_path):
    fit = conjugate.fit(1, num_samples=draws, num_chains=1)
    assert sections(page(fit)) == [*ALWAYS, "predictive", "versions"]
    assert "Raise num_samples" in page(fit)
    fit.save(tmp_path / "fit.nc")
    assert gb.load(tmp_path / "fit.nc").notices == fit.notices


def test_one_chain_has_no_rank_plot(conjugate, page):
    text = page(conjugate.fit(1, num_chains=1))
    assert sections(text) == [*ALWAYS, *CHECKS, "predictive", "versions"]
    assert "Rank plots" not in text


def test_a_single_field_with_a_flat_prior(page):
    graph = families.lattice(8, 8)

    def ising(spins):
        flat = dist.ImproperUniform(dist.constraints.real, (), ())
        q = families.Ising(numpyro.sample("coupling", flat), 0.0, graph)
        gb.score_factor("spins", gb.rules.Pseudolikelihood(), q, obs=spins)

    spins = np.random.default_rng(0).choice([-1, 1], 64)
    text = page(gb.fit(ising, spins, eta=1, num_samples=200, num_chains=1, progress_bar=False))
    assert sections(text) == [*ALWAYS, *CHECKS, "predictive", "versions"]
    assert "The prior matters for no parameter" in text


def test_a_notebook_shows_the_summary_and_the_verdict(engel_fit, funnel_fit):
    display = engel_fit._repr_html_()
    assert f"{engel_fit.get_samples()['b'].mean():.4f}" in display
    assert "Verdict: sound" in display
    assert funnel_fit._repr_html_().count("<tr>") <= 31


@pytest.mark.parametrize("width", [1280, 400])
@pytest.mark.parametrize("name", ["engel_fit", "funnel_fit", "awkward_fit"])
def test_chromium_shows_it_offline_with_no_sideways_scroll(name, width, browser, written, request):
    url = written(request.getfixturevalue(name)).as_uri()
    tab, events, requests = browser.new_page(viewport={"width": width, "height": 800}), [], []
    for event in ("console", "pageerror", "dialog"):
        tab.on(event, lambda seen: events.append(seen))
    tab.on("request", lambda sent: requests.append(sent.url))
    tab.goto(url)
    tab.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")

    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    widths = tab.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= 6
    assert min(widths) > 0
    assert events == []
    assert [sent for sent in requests if not sent.startswith("data:")] == [url]
    tab.close()
