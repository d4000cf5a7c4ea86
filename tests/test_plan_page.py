"""The page of a plan, in Debian's Chromium."""

import shutil

import pytest
from parity import run_python

pytestmark = pytest.mark.slow
SCRIPT = """
import torch
model = torch.nn.Linear(30000, 30000).to("tpu")
optimizer = torch.optim.AdamW(model.parameters())
while True:
    model(torch.ones(8, 30000).to("tpu")).sum().backward()
    optimizer.step()
"""
OUTSIDE = """
return [...document.querySelectorAll("td, svg, .bars span, .key, p")].filter(each => {
    const box = each.getBoundingClientRect();
    return box.right > innerWidth || box.left < 0;
}).map(each => each.textContent)
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from selenium import webdriver

    folder = tmp_path_factory.mktemp("plan")
    (folder / "train.py").write_text(SCRIPT)
    options = "--tpu v5e-1,v6e-1,v5p-8 --price v6e-1=2.7 --dry --steps 3 --html plan.html"
    run_python("-m", "torchtpu", "plan", *options.split(), "train.py", cwd=folder)
    driver = shutil.which("chromedriver")
    assert driver, "install Debian's chromium and chromium-driver"
    settings = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "no-first-run", "disable-background-networking"):
        settings.add_argument(f"--{flag}")
    with webdriver.Chrome(settings, webdriver.ChromeService(driver)) as chromium:
        chromium.get((folder / "plan.html").as_uri())
        yield chromium


@pytest.mark.parametrize("width", [360, 1280])
def test_everything_is_on_the_screen(browser, width, tmp_path):
    metrics = {"width": width, "height": 1900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.save_screenshot(tmp_path / "page.png")
    assert browser.execute_script(OUTSIDE) == []
    assert " to $" in browser.find_element("css selector", ".slices").text


def test_each_plot_has_the_same_scale_a_limit_and_an_upper_estimate(browser):
    plots = browser.find_elements("tag name", "svg")
    scales = {tuple(t.text for t in plot.find_elements("tag name", "text")[:-1]) for plot in plots}
    assert (len(plots), len(scales)) == (3, 1)
    assert all(len(plot.find_elements("css selector", ".limit, .upper")) == 2 for plot in plots)
