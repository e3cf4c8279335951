"""The vision families against transformers on tiny checkpoints, and the real SmolVLM."""

import json

import pytest
import transformers
from PIL import Image, ImageDraw

from ritorno import LLM, SamplingParams
from ritorno.core.errors import CheckpointError, ConfigError, RequestError
from ritorno.text.chat.conversation import Conversation
from tests.support import ALL_CASES
from tests.support.checkpoints import edited_copy, save_tiny_checkpoint
from tests.support.command import ritorno
from tests.support.models import exact, fingerprints, logprob_errors, small_llm
from tests.support.shapes import IMAGE_TOKEN, SEE_IMAGES_WHOLE
from tests.support.vision import SMOLVLM, VISION_FAMILIES, asking, picture, vision_logprobs

SIZES = {
    "square": [(80, 80)],
    "wide": [(301, 37)],
    "tall": [(45, 131)],
    "tiny": [(3, 2)],
    "over the most pixels": [(333, 257)],
    "several": [(60, 44), (9, 70), (60, 44), (100, 100)],
}
# The oracle would take a sampled placeholder for part of an image.
PARAMS = exact(20, prompt_logprobs=20, logit_bias={IMAGE_TOKEN: -100})


def worst_error(folder, sizes, **options):
    images = [picture(*size) for size in sizes]
    is_whole = json.loads((folder / "config.json").read_text())["model_type"] in SEE_IMAGES_WHOLE
    llm = small_llm(folder, max_num_batched_tokens=150 if is_whole else 37, max_num_seqs=2)
    (result,) = llm.chat(asking(*images), PARAMS, mm_processor_kwargs=options)
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    return max(logprob_errors(result, vision_logprobs(folder, tokens, images, **options)))


@pytest.mark.parametrize(
    "case", SIZES if ALL_CASES else ["tiny", "over the most pixels", "several"]
)
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_float32_is_within_1e_3_of_transformers(tiny_family, family, case):
    if (family, case) == ("mistral3", "tiny"):
        pytest.skip("transformers fails on an image of one token")
    assert worst_error(tiny_family(family), SIZES[case]) < 1e-3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_5_vl", {"max_pixels": 2000}),
        ("qwen2_5_vl", {"min_pixels": 15_000}),
        ("idefics3", {"do_image_splitting": False}),
        ("qwen3_vl", {"max_pixels": 2000}),
        (
            "gemma3",
            {
                "do_pan_and_scan": True,
                "pan_and_scan_min_crop_size": 20,
                "pan_and_scan_max_num_crops": 4,
                "pan_and_scan_min_ratio_to_activate": 1.2,
            },
        ),
        ("gemma4", {"max_soft_tokens": 140}),
        ("gemma4_unified", {"max_soft_tokens": 140}),
    ],
    ids=str,
)
def test_processor_options_mean_what_they_do_in_transformers(tiny_family, family, options):
    assert worst_error(tiny_family(family), [(90, 61)], **options) < 1e-3


def test_gemma_4s_image_tokens_may_see_each_other_beside_shared_caches(tmp_path):
    save_tiny_checkpoint(tmp_path, "gemma4", use_bidirectional_attention="vision")
    images = [picture(60, 44), picture(9, 70)]
    (result,) = small_llm(tmp_path).chat(asking(*images), PARAMS)
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    assert max(logprob_errors(result, vision_logprobs(tmp_path, tokens, images))) < 1e-3


@pytest.mark.parametrize(
    ("family", "margin", "tokens"), [("gemma3", "\n\n", 36), ("gemma4", "", 64)]
)
def test_gemmas_images_are_fenced_as_by_its_processor(tiny_family, family, margin, tokens):
    llm = small_llm(tiny_family(family))
    (result,) = llm.chat(asking(picture(50, 50)), exact(1))
    image = f"{margin}<fake_token_around_image>{'<image>' * tokens}<global-img>{margin}"
    assert f"user: {image}.the" in llm._text.tokenizer.decode(result.prompt_token_ids)


def test_a_step_too_small_for_an_image_that_is_seen_whole_is_refused(tiny_family):
    with pytest.raises(ConfigError, match=r"a whole image of 36 tokens .* raise it to 100"):
        small_llm(tiny_family("gemma3"), max_num_batched_tokens=99)


@pytest.mark.parametrize("kind", ["input_audio", "audio_url", "video_url"])
def test_media_that_a_family_does_not_take_are_refused_by_name(tiny_family, kind):
    messages = [{"role": "user", "content": [{"type": kind, kind: {"url": "x"}}]}]
    with pytest.raises(RequestError, match=f"'{kind}' is not supported"):
        small_llm(tiny_family("gemma3")).chat(messages)


def test_qwens_published_flat_config_and_transformers_own_names_mean_the_same(
    tmp_path, tiny_family
):
    saved = tiny_family("qwen2_5_vl")
    text = json.loads((saved / "config.json").read_text())["text_config"]
    scaling = {"type": "mrope", "mrope_section": text.pop("rope_parameters")["mrope_section"]}
    flat = text | {"model_type": "qwen2_5_vl", "rope_theta": 500, "rope_scaling": scaling}
    published = edited_copy(saved, tmp_path / "flat", ["text_config"], **flat)
    renamed = edited_copy(saved, tmp_path / "renamed")
    model = transformers.AutoModelForImageTextToText.from_pretrained(saved)
    model.save_pretrained(renamed, save_original_format=False)

    results = [
        small_llm(one).chat(asking(picture(50, 30)), exact()) for one in (saved, published, renamed)
    ]

    assert fingerprints(results[0]) == fingerprints(results[1]) == fingerprints(results[2])


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen2_5_vl", {"vision_config": {"num_heads": 2}}, "num_heads cannot be 2"),
        ("qwen2_5_vl", {"vision_config": {"window_size": 7}}, "window_size cannot be 7"),
        (
            "qwen2_5_vl",
            {"rope_parameters": {"mrope_section": [1, 2]}},
            "mrope_section .* add up to 12",
        ),
        ("idefics3", {"scale_factor": 3}, "image_size .* multiple of 15"),
        ("idefics3", {"image_token_id": 100}, "image_token_id 100 is no special token"),
        ("idefics3", {"model_type": "llava"}, "model_type llava"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_named(tiny_family, family, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        small_llm(tiny_family(family), hf_overrides=overrides)


def drawing(colour, shape):
    image = Image.new("RGB", (400, 400), "white")
    draw = ImageDraw.Draw(image)
    if shape == "triangle":
        draw.polygon([(200, 60), (50, 340), (350, 340)], fill=colour)
    else:
        {"circle": draw.ellipse, "square": draw.rectangle}[shape]((80, 80, 320, 320), fill=colour)
    return image


COLOUR, SHAPE = "What color is the shape?", "What shape is in the picture?"


@pytest.fixture(scope="module")
def smolvlm():
    return LLM(SMOLVLM, mm_processor_kwargs={"do_image_splitting": False})


@pytest.mark.parametrize(
    ("colour", "shape"), [("red", "circle"), ("blue", "square"), ("green", "triangle")]
)
def test_smolvlm_names_colours_and_shapes(smolvlm, colour, shape):
    conversations = [asking(drawing(colour, shape), text=question) for question in (COLOUR, SHAPE)]
    results = smolvlm.chat(conversations, SamplingParams(temperature=0, max_tokens=24))
    for word, result in zip((colour, shape), results, strict=True):
        assert word in result.outputs[0].text.lower()


def test_generate_takes_an_image(capsys, tmp_path):
    drawing("red", "circle").save(tmp_path / "a photo.jpg")
    flags = "--mm-processor-kwargs.do_image_splitting", "false", "--temperature", 0
    arguments = "--image", tmp_path / "a photo.jpg", "--prompt", COLOUR, "--max-tokens", 24
    outcome = ritorno(capsys, "generate", SMOLVLM, *flags, *arguments)
    assert outcome.code == 0
    assert "red" in outcome.out.lower()


@pytest.mark.parametrize(
    ("size", "tiles"), [((512, 512), 17), ((1024, 768), 13), ((300, 1999), 5), ((900, 1), 5)]
)
def test_smolvlms_prompt_is_that_of_transformers(smolvlm, size, tiles):
    image = picture(*size)
    ours = smolvlm._text.chat.prompt(
        Conversation(asking(image), media_options={"do_image_splitting": True}), 8192
    )
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    assert ours.tokens == processor(text=ours.text, images=[image])["input_ids"][0]
    assert [item.tokens for item in ours.media] == [64] * tiles
