"""The web page, in headless Chromium."""

import os
import re
import shutil
import signal
from importlib import resources

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from ritorno.graphs.plan import Fallback
from tests.support import scripted
from tests.support.adapters import save_adapter
from tests.support.audio import WHISPER, recordings
from tests.support.checkpoints import edited_copy
from tests.support.command import patched, serving, wait_for
from tests.support.scripted import script

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
OFFLINE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
SLOW_AND_SCRIPTED = patched("time.sleep(0.004)", scripted.PROGRAM)
LONG = script("</think>" + "a line\n" * 400)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        assert not os.environ.get("CI"), "chromium is missing"
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE + MICROPHONE)


@pytest.fixture
def page(browser):
    failures = []
    with browser.new_page(viewport={"width": 1000, "height": 500}) as page:
        page.on("pageerror", lambda error: failures.append(error))
        yield page
    assert failures == []


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    folder = edited_copy(tiny, tmp_path_factory.mktemp("page"), max_position_embeddings=4096)
    adapter = f"pirate={save_adapter(folder, folder / 'pirate')}"
    flags = "--served-model-name", "tiny", "--enable-lora", "--lora-modules", adapter
    model = scripted.add_markup(folder)
    with serving(folder / "log", model, *flags, "--no-speculate", program=SLOW_AND_SCRIPTED) as (
        url,
        _,
    ):
        yield url


@pytest.fixture
def sent(page, thinker):
    """Opens the page, and gives the bodies of the chat requests that it sends."""
    bodies = []
    page.on("request", lambda one: one.post_data and bodies.append(one.post_data_json))
    page.goto(thinker)
    expect(page.get_by_label("Model")).to_have_value("tiny")
    return bodies


def button(page, name):
    return page.get_by_role("button", name=name)


def say(page, text, waits=True):
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()
    if waits:
        expect(button(page, "Send")).to_be_enabled()


def test_a_chat_with_an_image_shows_as_text_and_in_the_pictures(page, tiny_family, tmp_path):
    Image.new("RGB", (60, 120), "red").save(tmp_path / "red.png")
    loaded = []
    page.on("request", lambda request: loaded.append(request.url))

    def make_the_model_write_markup(route):
        route.continue_(
            post_data=route.request.post_data_json | {"structured_outputs": {"choice": [MARKUP]}}
        )

    page.route("**/v1/chat/completions", make_the_model_write_markup)
    flags = "--api-key", "secret", "--compilation-config.cudagraph_mode", "FULL_DECODE_ONLY"
    flags += "--root-path", "llm"
    with serving(tmp_path / "log", tiny_family("qwen2_5_vl"), *flags) as (url, _):
        page.goto(f"{url}/llm")
        page.get_by_label("API key").fill("wrong")
        say(page, "a")
        for banner in map(page.get_by_role, ("status", "alert")):
            expect(banner).to_contain_text("This key is wrong.")
        page.get_by_label("API key").fill("secret")
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.get_by_role("status")).to_be_empty()
        page.locator("#images").set_input_files(tmp_path / "red.png")
        page.get_by_label("Message").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator(".assistant .content")).to_have_text(MARKUP)
        expect(page.locator(".user")).to_have_text(MARKUP)
        expect(page.locator("#messages img")).to_have_count(1)
        expect(page.locator("#replays")).to_contain_text("decode 1")
        expect(page.locator("#replays")).to_contain_text("encoder")
        expect(page.locator(".assistant .content")).to_be_in_viewport()
        replays = sum(map(int, page.locator("#replays td:nth-child(2)").all_text_contents()))
        expect(page.locator("#summary")).to_contain_text(f"{replays} of ")
        expect(page.locator("#eager")).to_contain_text("mode The graph mode has no graphs for")
    assert page.title() == "Ritorno"
    assert all(address.startswith((f"{url}/llm", "data:")) for address in loaded)
    assert "GET /metrics 200" not in (tmp_path / "log").read_text()


def test_every_eager_reason_has_a_sentence():
    source = (resources.files("ritorno.server") / "page" / "graphs.js").read_text()
    assert set(re.findall(r'^  (\w+): "[A-Z].*\.",$', source, re.MULTILINE)) == set(Fallback)


def test_the_controls_reach_the_request_and_reasoning_stands_apart(page, sent):
    page.get_by_label("Model").select_option(label="pirate (adapter of tiny)")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.7")
    say(page, script("let me see</think>Aye."))
    expect(page.locator(".reasoning div")).to_have_text("let me see")
    expect(page.locator(".content")).to_have_text("Aye.")
    (body,) = sent
    assert (body["model"], body["temperature"]) == ("pirate", 0.7)
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}


def test_a_reply_leaves_the_view_alone_and_is_marked_when_stopped(page, sent):
    pane, content = page.locator("#messages"), page.locator(".content")
    page.get_by_label("Message").fill(LONG)
    button(page, "Send").dblclick()
    expect(content).to_contain_text("a line\n" * 20)
    assert pane.evaluate("pane => pane.scrollTop") > 0
    pane.evaluate("pane => pane.scrollTop = 0")
    length = len(content.text_content())
    wait_for(lambda: len(content.text_content()) > length + 30)
    assert pane.evaluate("pane => pane.scrollTop") == 0
    button(page, "Stop").click()
    expect(page.locator(".mark")).to_have_text("Stopped.")
    assert len(sent) == 1


def test_a_failure_is_in_sight_in_plain_words_and_can_be_tried_again(page, sent):
    say(page, script("</think>" + "a\n" * 30))
    page.route("**/v1/chat/completions", lambda route: route.abort(), times=1)
    say(page, again := script("</think>Here."))
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.locator("#failure-text")).to_have_text("The server cannot be reached.")
    expect(page.get_by_label("Message")).to_have_value(again)
    button(page, "Try again").click()
    expect(page.locator(".content").last).to_have_text("Here.")
    expect(page.get_by_role("alert")).to_be_hidden()
    assert [one["role"] for one in sent[-1]["messages"]] == ["user", "assistant", "user"]


def test_a_full_context_says_to_clear_the_chat(page, sent):
    say(page, "x" * 3800 + LONG)
    expect(page.locator(".mark")).to_contain_text("the context is full. Clear the chat")
    say(page, "more")
    expect(page.locator("#failure-text")).to_contain_text("too long for this model. Clear it")
    button(page, "Clear").click()
    say(page, script("</think>Yes."))
    expect(page.locator(".message")).to_have_count(2)


def test_an_image_that_the_model_cannot_see_can_be_removed(page, sent, tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    page.locator("#images").set_input_files(tmp_path / "a.png")
    say(page, script("</think>Fine."))
    expect(page.locator("#failure-text")).to_contain_text("This model cannot see images.")
    button(page, "Remove a.png").click()
    button(page, "Try again").click()
    expect(page.locator(".content")).to_have_text("Fine.")


def test_a_message_that_is_stopped_beside_a_draft_stays_in_sight(page, sent):
    page.route("**/v1/chat/completions", lambda route: None)
    page.get_by_label("Message").fill("first")
    page.get_by_label("System prompt").press("Enter")
    expect(page.get_by_label("Message")).to_have_value("first")
    button(page, "Send").click()
    expect(page.get_by_text("Waiting for the first token")).to_be_visible()
    page.get_by_label("Message").fill("second")
    button(page, "Stop").press("Enter")
    expect(page.locator(".message")).to_have_text(re.compile("^firstNot answered"))
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.get_by_label("Message")).to_have_value("second")


def test_a_text_model_says_that_the_chat_holds_an_image(page, sent, tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    ending = 'data: {"choices": [{"delta": {"content": "Red."}, "finish_reason": "stop"}]}\n\n'
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=ending))
    page.locator("option").first.evaluate("option => option.dataset.images = true")
    page.locator("#images").set_input_files(tmp_path / "a.png")
    say(page, "a")
    page.get_by_label("Model").select_option(index=1)
    say(page, "b")
    expect(page.locator("#failure-text")).to_contain_text("This chat holds an image")


@pytest.mark.parametrize(("scheme", "ground"), [("light", (255,) * 3), ("dark", (18,) * 3)])
def test_coloured_text_has_enough_contrast(page, sent, scheme, ground):
    def luminance(colour):
        levels = [value / 255 for value in colour]
        red, green, blue = (v / 12.92 if v < 0.04 else ((v + 0.055) / 1.055) ** 2.4 for v in levels)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    def colour(part, key):
        text = page.locator(part).evaluate(f"part => getComputedStyle(part).{key}")
        return [*map(int, re.findall(r"\d+", text))]

    page.emulate_media(color_scheme=scheme)
    say(page, script("</think>Yes."))
    bubble = [colour(".user", key) for key in ("color", "backgroundColor")]
    for pair in bubble, (colour("#failure", "color"), ground):
        assert max(map(luminance, pair)) / min(map(luminance, pair)) >= 4.5


@pytest.mark.parametrize(("width", "height"), [(390, 720), (720, 390)])
def test_on_a_phone_send_is_in_sight(page, sent, width, height):
    page.set_viewport_size({"width": width, "height": height})
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)


def test_on_a_phone_all_fits_and_can_be_touched(page, sent):
    page.set_viewport_size({"width": 320, "height": 640})
    say(page, script("</think>Yes."))
    expect(page.locator("#replays")).to_contain_text("decode")
    assert min(one.bounding_box()["height"] for one in page.get_by_role("button").all()) >= 44
    for part in page.locator("html, section").all():
        assert part.evaluate("part => part.scrollWidth <= part.clientWidth")


def test_a_hung_server_shows_no_speed_and_a_new_one_shows_its_model(page, tiny, tmp_path):
    with serving(tmp_path / "log", tiny, "--served-model-name", "old") as (url, process):
        page.goto(url)
        expect(page.get_by_label("Model")).to_have_value("old")
        process.send_signal(signal.SIGSTOP)
        expect(page.get_by_role("status")).to_have_text("The server cannot be reached.")
        expect(page.locator("#speed")).not_to_have_text(re.compile(r"\d"))
    port = url.rpartition(":")[2]
    with serving(tmp_path / "log", tiny, "--served-model-name", "new", port=port):
        expect(page.get_by_label("Model")).to_have_value("new")
        expect(page.get_by_role("status")).to_be_empty()


def test_a_speech_model_takes_a_file_and_the_microphone(page, tmp_path):
    with serving(tmp_path / "log", WHISPER) as (url, _):
        page.goto(url)
        expect(page.get_by_label("Message")).to_be_hidden()
        page.locator("#audio").set_input_files(
            {"name": "a", "mimeType": "audio/wav", "buffer": b"x"}
        )
        expect(page.get_by_role("alert")).to_contain_text("it is damaged")
        page.locator("#audio").set_input_files(recordings()[1])
        expect(page.locator(".assistant")).to_contain_text("young man")
        page.get_by_role("button", name="Record").click()
        page.wait_for_timeout(700)
        with page.expect_response("**/transcriptions") as response:
            page.get_by_role("button", name="Finish recording").click()
        assert response.value.status == 200
        expect(page.locator(".user").last).to_have_text("A recording")
