"""Video in a conversation, against transformers on tiny checkpoints.

transformers' video processors need torchvision. So its image processors resize the frames here,
and the choices of frames and the prompts' texts are written out as those processors make them.
"""

import base64
import io
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from ritorno import RitornoError
from ritorno.media.video.decoding import open_video
from tests.support.audio import in_container, sound
from tests.support.checkpoints import image_processor, load_oracle
from tests.support.models import exact, fingerprints, logprob_errors, small_llm
from tests.support.shapes import IMAGE_TOKEN, VIDEO_TOKEN
from tests.support.vision import asking, picture

PARAMS = exact(6, prompt_logprobs=20, logit_bias={IMAGE_TOKEN: -100, VIDEO_TOKEN: -100})
FRAMES = [picture(48, 32, seed) for seed in range(13)]
OPEN, CLOSE = "<fake_token_around_image>", "<global-img>"
TIMED_PAIRS = "".join(
    f"<{time} seconds><|vision_start|>{'<|video_pad|>' * 24}<|vision_end|>"
    for time in ("0.2", "1.5", "2.8")
)
TIMED_FRAMES = " ".join(f"00:0{time} {OPEN}{'<|video|>' * 60}{CLOSE}" for time in "012")
LISTED = "".join(f"\nFrame from 00:0{time}:{OPEN}{CLOSE}{'<image>' * 16}{OPEN}" for time in "013")
INTRODUCED = "You are provided the following series of three frames from a 0:00:03 [H:MM:SS] video."
# At four frames a second: the options, the frames that are chosen, and the text.
CASES = {
    "qwen2_5_vl": ({"min_pixels": 64}, [0, 2, 4, 6, 8, 10], "<|video_pad|>" * 72),
    **dict.fromkeys(["qwen3_vl", "qwen3_5_moe"], ({}, [0, 2, 5, 7, 10, 12], TIMED_PAIRS)),
    **dict.fromkeys(["gemma4", "gemma4_unified"], ({"num_frames": 3}, [0, 4, 8], TIMED_FRAMES)),
    "smolvlm": ({}, [0, 6, 12], f"{INTRODUCED}\n{LISTED}\n\n"),
}


def video_file(frames, times=None, format="mov", codec="png", pixels="rgb24", rotation=0):
    """The times are in quarters of a second."""
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate=4)
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for time, image in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = time, Fraction(1, 4)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def watching(data, *images):
    url = f"data:video/mp4;base64,{base64.b64encode(data).decode()}"
    (message,) = asking(*images)
    message["content"].insert(0, {"type": "video_url", "video_url": {"url": url}})
    return [message]


def oracle_inputs(family, ids, frames):
    if family == "smolvlm":
        enlarged = [[frame.resize((110, 74), Image.LANCZOS) for frame in frames]]
        processor = image_processor(family, do_image_splitting=False, do_resize=False)
        return dict(processor(enlarged, return_tensors="pt"))
    found = image_processor(family)(frames, return_tensors="pt")
    inputs = {"mm_token_type_ids": 2 * (ids == VIDEO_TOKEN).int()}
    if family.startswith("gemma"):
        return inputs | {
            "pixel_values_videos": found["pixel_values"],
            "video_position_ids": found["image_position_ids"],
            "num_frames_per_video": torch.tensor([len(frames)]),
        }
    # An image fills both of a patch's frames.
    patches = found["pixel_values"].view(len(frames) // 2, 2, -1, 3, 2, 16)[..., 0, :]
    inputs["pixel_values_videos"] = patches.permute(0, 2, 3, 1, 4).reshape(-1, 96)
    inputs["video_grid_thw"] = torch.tensor([[len(patches), *found["image_grid_thw"][0, 1:]]])
    times = {"second_per_grid_ts": torch.tensor([3.25 / 3])}
    return inputs | times if family == "qwen2_5_vl" else inputs


@pytest.mark.parametrize("family", CASES)
def test_float32_is_within_1e_3_of_transformers(tiny_family, family):
    options, chosen, text = CASES[family]
    llm = small_llm(folder := tiny_family(family), max_num_batched_tokens=75, max_num_seqs=2)
    (result,) = llm.chat(watching(video_file(FRAMES)), PARAMS, mm_processor_kwargs=options)
    assert f"user:{text}the lazy" in llm._text.tokenizer.decode(result.prompt_token_ids)
    model = load_oracle(folder)
    model.config.video_token_id = VIDEO_TOKEN
    ids = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids])
    inputs = oracle_inputs(family, ids, [FRAMES[at] for at in chosen])
    if family == "gemma4_unified":  # See vision_logprobs.
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, torch.zeros(*ids.shape, 1), None, None, None, inputs["mm_token_type_ids"]
        )
    with torch.no_grad():
        expected = model(ids, **inputs).logits[0].log_softmax(-1).numpy()
    assert max(logprob_errors(result, expected)) < 1e-3


def test_the_same_bits_in_a_batch_and_no_prefix_shared_across_rates(tiny_family):
    folder, small = tiny_family("qwen2_5_vl"), {"mm_processor_kwargs": {"min_pixels": 64}}
    files = video_file(FRAMES[:4]), video_file(FRAMES[:4], [0, 2, 4, 6]), video_file(FRAMES[:1])
    asked = [watching(data, picture(20, 30)) for data in files]
    eager = small_llm(folder, enforce_eager=True, enable_prefix_caching=False, **small)
    alone = fingerprints(eager.chat(one, exact())[0] for one in asked)
    busy = small_llm(folder, max_num_batched_tokens=29, block_size=16, **small)
    assert fingerprints(busy.chat(asked * 2, exact())) == alone * 2
    assert alone[0] != alone[1]
    frames = np.array(FRAMES[:4]), {"fps": 4}
    results = [
        busy.generate({"prompt": "<|video_pad|>a", "multi_modal_data": {"video": one}}, exact())
        for one in (frames, files[0])
    ]
    assert fingerprints(results[0]) == fingerprints(results[1])


GREYS = [Image.new("RGB", (64, 32), (20 * number,) * 3) for number in range(12)]


def greys_of(video, numbers):
    return [round(np.mean(frame) / 20) for frame in video.frames(numbers)]


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_usual_files_give_their_frames_in_order(format, codec):
    video = open_video(video_file(GREYS, None, format, codec, "yuv420p"))
    assert (video.footage.frames, video.footage.rate, video.footage.size) == (12, 4, (64, 32))
    assert greys_of(video, [0, 0, 5, 11]) == [0, 0, 5, 11]


def test_uneven_frames_are_those_on_the_screen_at_even_times():
    video = open_video(video_file(GREYS[:5], [0, 1, 2, 3, 40]))
    assert (video.footage.rate, greys_of(video, range(5))) == (0.4, [3, 3, 3, 3, 4])


def test_a_phones_video_is_turned_upright():
    video = open_video(video_file(FRAMES[:2], rotation=-90))
    assert video.footage.size == (32, 48)
    assert np.array_equal(next(video.frames([1])), np.rot90(FRAMES[1], -1))


def test_a_video_that_cannot_be_taken_is_refused(tiny_family, monkeypatch):
    llm, data = small_llm(tiny_family("gemma4")), video_file(FRAMES * 3)

    def refused(data, message, **options):
        with pytest.raises(RitornoError, match=message):
            llm.chat(watching(data), mm_processor_kwargs=options)

    refused(data, "video 1: the media so far take 1,920 tokens; --max-model-len is 1,024")
    refused(data, "fps or num_frames, and not both", fps=1, num_frames=2)
    refused(data[:999], "video 1: it is damaged")
    refused(in_container(sound(1), "ipod", "aac"), "it has no frames")
    monkeypatch.setattr("ritorno.media.video.decoding.MAX_VIDEO_PIXELS", 50_000)
    refused(data, "50,000 pixels in all, the limit")
    monkeypatch.setitem(sys.modules, "av", None)
    refused(data, r"video needs PyAV: pip install 'ritorno\[video\]'")
