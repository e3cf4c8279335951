"""Images as people have them, and the places they may come from."""

import base64
import http.server
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, RequestError
from ritorno.media import sources
from ritorno.media.image.decoding import ImageFile
from ritorno.media.sources import MediaSources
from tests.support.models import exact, fingerprints, small_llm
from tests.support.vision import asking, data_url, file_bytes, picture

RED, WHITE = (255, 0, 0), (255, 255, 255)


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), right)
    image.paste(Image.new(mode, (16, 16), left))
    return image


def with_palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, 0, 0, 0])
    return image


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return halves("RGB", RED, WHITE).rotate(90, expand=True), exif


def grey16(right):
    return Image.fromarray(np.repeat(np.uint16([[0x8080, right]] * 16), 16, axis=1))


RED_AND_WHITE = {
    **{
        kind: file_bytes(halves("RGB", RED, WHITE), kind)
        for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP")
    },
    **{
        f"rotated {kind}": file_bytes(turned()[0], kind, exif=turned()[1])
        for kind in ("JPEG", "PNG", "WEBP")
    },
    "damaged tags": file_bytes(halves("RGB", RED, WHITE), "JPEG", exif=b"Exif\0\0garbage"),
    "progressive": file_bytes(halves("RGB", RED, WHITE), "JPEG", progressive=True),
    "no end marker": file_bytes(halves("RGB", RED, WHITE), "JPEG")[:-2],
    **{kind: file_bytes(halves("RGB", RED, WHITE), kind) for kind in ("AVIF", "TIFF")},
    "alpha": file_bytes(halves("RGBA", (*RED, 255), (0, 0, 0, 0))),
    "colour key": file_bytes(halves("RGB", RED, (0, 9, 0)), transparency=(0, 9, 0)),
    "palette": file_bytes(with_palette(), transparency=1),
    "palette GIF": file_bytes(with_palette(), "GIF", transparency=1),
    "CMYK": file_bytes(halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 0)), "JPEG"),
    "animation": file_bytes(
        halves("RGB", RED, WHITE), "GIF", save_all=True, append_images=[picture(32, 16)]
    ),
}
GREY_AND_WHITE = {
    "16 bits": file_bytes(grey16(0xFFFF)),
    "16 bits, keyed": file_bytes(grey16(7), transparency=7),
    "grey and alpha": file_bytes(halves("LA", (0, 127), (0, 0))),
}


@pytest.mark.parametrize("case", RED_AND_WHITE | GREY_AND_WHITE)
def test_an_image_reads_as_a_viewer_shows_it(case):
    image = ImageFile((RED_AND_WHITE | GREY_AND_WHITE)[case]).decode()
    left = RED if case in RED_AND_WHITE else (128, 128, 128)
    assert (image.mode, image.size) == ("RGB", (32, 16))
    np.testing.assert_allclose(
        [image.getpixel((4, 8)), image.getpixel((28, 8))], [left, WHITE], atol=4
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_large_image_is_decoded_smaller_and_still_upright(kind):
    image, exif = turned()
    file = ImageFile(
        file_bytes(image.resize((3000, 6000), Image.Resampling.NEAREST), kind, exif=exif)
    )
    decoded = file.decode(needed=(300, 600))
    assert (file.size, 600 <= decoded.width == 2 * decoded.height < 1200) == ((6000, 3000), True)
    np.testing.assert_allclose(
        [decoded.getpixel((100, 100)), decoded.getpixel((500, 100))], [RED, WHITE], atol=4
    )


def png_claiming(width, height):
    data = bytearray(file_bytes(picture(4, 4)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a JPEG"),
        (file_bytes(picture(9, 9), "PCX"), "not a JPEG"),
        (file_bytes(picture(64, 64))[:999], "damaged"),
        (file_bytes(picture(64, 64), "JPEG")[:999], "damaged"),
        (png_claiming(9000, 9000), "9,000 x 9,000 pixels; the limit is 80,000,000"),
        (png_claiming(99_999, 99_999), "the limit is 80,000,000"),
        (b"\0\0\0\x18ftypmp42", "goes in a video_url part"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_the_cause(data, message):
    with pytest.raises(RequestError, match=message):
        ImageFile(data).decode()


def read(url, **flags):
    return MediaSources(EngineConfig.from_flags("model", **flags)).read(url)


def test_a_data_url_may_be_wrapped_escaped_or_unpadded():
    data = bytes(range(256))
    plain = base64.b64encode(data).decode()
    wrapped, safe = base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode()
    for text in (plain, wrapped, safe, plain.rstrip("="), plain.replace("+", "%2B")):
        assert read(f"DATA:image/png;BASE64,{text}") == data


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png;base64,é!", "not valid base64"),
        ("data:image/png,abc", "must be in base64"),
        ("photo.png", "must begin with data:"),
        ("file:///photo.png", "without --allowed-local-media-path"),
    ],
)
def test_a_bad_url_is_refused_with_the_cause(url, message):
    with pytest.raises(RequestError, match=message):
        read(url)


def test_files_are_read_only_inside_the_allowed_folder(tmp_path):
    inside = tmp_path / "my images"
    inside.mkdir()
    (inside / "a b").write_bytes(b"yes")
    (tmp_path / "secret").write_bytes(b"no")
    (inside / "link").symlink_to(tmp_path / "secret")
    assert read((inside / "a b").as_uri(), allowed_local_media_path=inside) == b"yes"
    for name, message in (("../secret", "outside"), ("link", "outside"), ("none", "no such file")):
        with pytest.raises(RequestError, match=message):
            read(f"{inside.as_uri()}/{name}", allowed_local_media_path=inside)
    with pytest.raises(ConfigError, match="is not a folder"):
        read("", allowed_local_media_path=inside / "a b")


@pytest.fixture
def image_host():
    """A server of this test's own, by its port, with the paths that it was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            host = self.path.removeprefix("/to/")
            self.send_response(302 if host != self.path else 200 if host == "/image" else 404)
            self.send_header("Location", f"http://{host}:{server.server_port}/image")
            self.end_headers()
            self.wfile.write(b"pixels")

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port, asked
        server.shutdown()


def test_only_allowed_hosts_are_fetched_from_even_by_a_redirect(image_host, monkeypatch):
    port, asked = image_host
    monkeypatch.setenv("no_proxy", "*")
    url, allowed = f"http://127.0.0.1:{port}", {"allowed_media_domains": "127.0.0.1"}
    for target, flags, message in (
        (f"{url}/image", {}, "'127.0.0.1' is not among --allowed-media-domains"),
        (f"http://127.0.0.1@localhost:{port}/image", allowed, "no user name"),
        (f"{url}/to/localhost", allowed, "'localhost' is not among"),
        (f"{url}/missing", allowed, "404"),
    ):
        with pytest.raises(RequestError, match=message):
            read(target, **flags)
    assert asked == ["/to/localhost", "/missing"]
    assert read(f"{url}/to/127.0.0.1", **allowed) == b"pixels"
    monkeypatch.setattr(sources, "MAX_MEDIA_BYTES", 5)
    with pytest.raises(RequestError, match="over 5 bytes"):
        read(f"{url}/image", **allowed)


@pytest.fixture(scope="module")
def llm(tiny_family):
    return small_llm(tiny_family("qwen2_5_vl"), limit_mm_per_prompt={"image": 3}, max_model_len=700)


def test_generate_and_chat_take_pillows_images_too(llm):
    image = picture(40, 24)
    (by_url,) = llm.chat(asking(image, text="a"), exact())
    parts = [{"type": "image_pil", "image_pil": image}, "a"]
    by_part = llm.chat([{"role": "user", "content": parts}], exact())
    by_data = llm.generate({"prompt": by_url.prompt, "multi_modal_data": {"image": image}}, exact())
    assert fingerprints([by_url]) == fingerprints(by_part) == fingerprints(by_data)


@pytest.mark.parametrize(
    ("chat", "options", "message"),
    [
        (asking(*[picture(8, 8)] * 4), {}, "4 images; --limit-mm-per-prompt is 3"),
        (asking(picture(8, 8), data_url(b"junk")), {}, "image 2: it is not a JPEG"),
        (asking(picture(900, 1)), {}, "at most 200 times the other"),
        (asking(*[picture(140, 140)] * 3), {}, "image 3: .* --max-model-len is 700"),
        (asking(picture(8, 8), text="<image>"), {}, "1 images and <image> 2 times"),
        (asking(picture(8, 8)), {"dpi": 2}, "has 'dpi'; this model takes min_pixels, max_pixels"),
        (asking(picture(8, 8)), {"max_pixels": 0}, "max_pixels cannot be 0"),
        (asking(picture(8, 8)), {"min_pixels": 99_999}, "above the max_pixels of 20,000"),
        (
            [{"role": "user", "content": [{"type": "audio_url"}]}],
            {},
            "'audio_url' is not supported, only text and image_url and video_url",
        ),
        (
            [{"role": "user", "content": [{"type": "image_url"}]}],
            {},
            "must have its image under image_url.url",
        ),
        ([{"role": "user", "content": [{"type": "image", "image": 3}]}], {}, "of type int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_the_cause(llm, chat, options, message):
    with pytest.raises(RequestError, match=message):
        llm.chat(chat, exact(), mm_processor_kwargs=options)


def test_other_media_are_refused_by_name(llm):
    with pytest.raises(RequestError, match="multi_modal_data has 'smell'"):
        llm.generate({"prompt": "a", "multi_modal_data": {"smell": []}})
    with pytest.raises(RequestError, match="takes no pieces of audio"):
        llm.generate({"prompt": "a", "multi_modal_data": {"audio": b"a"}})


def test_a_limit_of_no_images_leaves_the_encoder_unloaded(llm, tiny_family):
    text_only = small_llm(tiny_family("qwen2_5_vl"), limit_mm_per_prompt='{"image": 0}')
    assert text_only.graph_report()["encoder_steps"] is None
    assert fingerprints(text_only.chat(asking(), exact())) == fingerprints(
        llm.chat(asking(), exact())
    )
    with pytest.raises(RequestError, match="--limit-mm-per-prompt is 0"):
        text_only.chat(asking(picture(8, 8)))


def test_media_options_on_a_text_model_get_a_log_line(tiny, caplog):
    llm = small_llm(tiny, limit_mm_per_prompt={"image": 1})
    assert caplog.messages == [
        "--limit-mm-per-prompt has no effect: the model takes no images, video or audio"
    ]
    with pytest.raises(RequestError, match="the model takes no image in a prompt"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": picture(8, 8)}})


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ '' + m.content }}"])
def test_a_template_for_plain_text_gets_strings_with_the_images_in_them(tiny_family, content):
    template = "{% for m in messages %}" + content + "{% endfor %}"
    llm = small_llm(tiny_family("qwen3_5"), chat_template=template)
    assert llm.chat(asking(text="the fox"), exact(1))[0].prompt == "the fox"
    assert llm.chat(asking(picture(9, 9), text="a"), exact(1))[0].prompt == "<image>\na"
