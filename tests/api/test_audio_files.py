"""Audio as people save it."""

import sys
import tracemalloc

import numpy as np
import pytest

from ritorno.core.errors import RequestError
from ritorno.media.audio.decoding import read_audio
from ritorno.media.audio.loudness import Loudness
from ritorno.text.speech.transcript import Segment, Transcript
from tests.support.audio import RATE, in_container, saved, sound


def tone(rate, channels=1):
    wave = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate, dtype=np.float32)
    return wave if channels == 1 else np.stack([wave] * channels, 1)


def assert_is_the_tone(samples):
    assert abs(len(samples) - RATE) < RATE / 10
    spectrum = np.abs(np.fft.rfft(samples[3000:11_000]))
    assert spectrum.argmax() == 220
    assert 0.3 < spectrum.max() / 4000 < 0.55


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 8000, 1),
        ("WAV", "PCM_16", 44_100, 2),
        ("WAV", "PCM_24", 96_000, 6),
        ("WAVEX", "PCM_32", 11_025, 3),
        ("WAV", "DOUBLE", 16_000, 1),
        ("WAV", "ULAW", 8000, 1),
        ("FLAC", None, 22_050, 2),
        ("MP3", None, 44_100, 2),
        ("OGG", "VORBIS", 32_000, 1),
        ("OGG", "OPUS", 48_000, 2),
    ],
)
def test_the_default_install_reads(monkeypatch, format, subtype, rate, channels):
    monkeypatch.setitem(sys.modules, "av", None)
    assert_is_the_tone(read_audio(saved(tone(rate, channels), rate, format, subtype)))


@pytest.mark.parametrize(("format", "codec"), [("ipod", "aac"), ("webm", "libopus")])
def test_other_containers_need_the_extra_that_the_error_names(monkeypatch, format, codec):
    assert_is_the_tone(read_audio(data := in_container(tone(RATE), format, codec)))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RequestError, match=r"need PyAV: pip install 'ritorno\[video\]'"):
        read_audio(data)


def test_a_wav_that_was_written_to_a_pipe_states_no_length():
    data = saved(tone(RATE))
    assert_is_the_tone(read_audio(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]))


def test_a_playlist_is_not_followed(tmp_path):
    (tmp_path / "a.m4a").write_bytes(in_container(tone(RATE), "ipod", "aac"))
    (tmp_path / "list").write_text("ffconcat version 1.0\nfile a.m4a\n")
    with pytest.raises(RequestError, match="a format that is not known"):
        read_audio(tmp_path / "list")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "it is empty"),
        (saved(np.zeros(0)), "no samples"),
        (b"a text, and no sound" * 9, "a format that is not known"),
        (saved(sound(2))[:30], "damaged"),
        (saved(sound(2), format="FLAC")[:9000], "damaged"),
        (in_container(sound(1), "ipod", "aac")[:3000], "damaged"),
        (saved(np.full(9, np.nan), subtype="FLOAT"), "not a number"),
        (saved(np.zeros(9), 5), "its rate is 5 Hz"),
        (saved(sound(3.1)), "over 3 seconds"),
        (saved(sound(3.1), format="MP3"), "over 3 seconds"),
        ((np.zeros(9, np.int16), RATE), "must be floats"),
        (np.zeros(9), "samples and their rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(source, message):
    with pytest.raises(RequestError, match=message):
        read_audio(source, most_seconds=3)


def test_a_long_recording_takes_no_more_memory_than_its_samples():
    data = saved(np.zeros((300 * 44_100, 2), np.int16), 44_100, "FLAC")
    tracemalloc.start()
    Loudness(samples := read_audio(data))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(samples) == 300 * RATE
    assert peak < samples.nbytes * 1.15 + (8 << 20)


def test_cuts_fall_in_pauses_and_leave_out_only_silence():
    spoken = [sound(seconds, seconds) + sound(seconds, 7) for seconds in (22, 26, 19, 70, 5)]
    parts = [part for one in spoken for part in (one, np.full(RATE // 2, 1e-5, np.float32))]
    samples = np.concatenate([np.zeros(90 * RATE, np.float32), *parts])
    clips = [*Loudness(samples).clips(30 * RATE)]
    assert clips[0].start == 89.5 * RATE and clips[-1].stop == len(samples)
    assert [one.stop for one in clips[:-1]] == [one.start for one in clips[1:]]
    assert max(map(len, clips)) <= 30 * RATE
    assert all(np.abs(samples[one.stop - 999 : one.stop + 999]).max() < 1e-4 for one in clips[:3])


def test_subtitles_keep_text_as_text():
    scores = [], [], 0, 0, 0, 0, 0
    segments = [
        Segment(0.5, 3661.25, " a <b> & c\n\n--> d", *scores),
        Segment(3662, 3663, "e", *scores),
    ]
    transcript = Transcript("english", 4000, segments)
    assert transcript.subtitles("srt") == (
        "1\n00:00:00,500 --> 01:01:01,250\na <b> & c -> d\n\n"
        "2\n01:01:02,000 --> 01:01:03,000\ne\n\n"
    )
    assert transcript.subtitles("vtt").startswith(
        "WEBVTT\n\n00:00:00.500 --> 01:01:01.250\na &lt;b&gt; &amp; c --&gt; d\n\n01:01:02.000"
    )
