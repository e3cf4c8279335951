"""The web page, in headless Chromium."""

import os
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support.command import serving

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
OFFLINE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page():
    if not (program := shutil.which("chromium")):
        assert not os.environ.get("CI"), "chromium is missing"
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE).new_page()


def test_a_chat_with_an_image_shows_as_text_and_in_the_pictures(page, tiny_family, tmp_path):
    Image.new("RGB", (60, 60), "red").save(tmp_path / "red.png")
    loaded, failures = [], []
    page.on("request", lambda request: loaded.append(request.url))
    page.on("pageerror", lambda error: failures.append(error))

    def make_the_model_write_markup(route):
        route.continue_(post_data=route.request.post_data_json | {"guided_choice": [MARKUP]})

    page.route("**/v1/chat/completions", make_the_model_write_markup)
    flags = "--api-key", "secret", "--compilation-config.cudagraph_mode", "FULL_DECODE_ONLY"
    with serving(tmp_path / "log", tiny_family("qwen2_5_vl"), *flags) as (url, _):
        page.goto(url)
        page.get_by_label("API key").fill("secret")
        page.get_by_label("Images").set_input_files(tmp_path / "red.png")
        page.get_by_label("Message").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator(".assistant")).to_have_text(MARKUP)
        expect(page.locator(".user")).to_have_text(MARKUP)
        expect(page.locator("#messages img")).to_have_count(1)
        expect(page.locator("#replays")).to_contain_text("decode 1")
        expect(page.locator("#replays")).to_contain_text("encoder")
        expect(page.locator("#eager .bar")).to_have_count(1)

        page.get_by_label("Message").fill("too long " * 2000)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".error")).to_contain_text("max-model-len")
    assert (page.title(), failures) == ("Ritorno", [])
    assert all(address.startswith((url, "data:")) for address in loaded)
