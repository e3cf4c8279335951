"""Encoder graphs, the scheduling of images, and the inputs that broke other engines."""

import dataclasses
import functools
import itertools
import weakref

import numpy as np
import pytest

from ritorno.core.messages import MediaItem
from ritorno.core.step import Encoding
from ritorno.devices.base.host import collector_paused
from ritorno.devices.cpu.backend import CpuBackend
from ritorno.engine import media_capacity
from ritorno.graphs.arena import allocate_arenas
from ritorno.layers.vision import EncoderShape
from ritorno.runner import image_layout
from ritorno.runner.step_buffer import StepBuffer
from ritorno.scheduler.media_cache import MediaCache
from tests.support import faults
from tests.support.command import ritorno
from tests.support.models import exact, fingerprints, replays, small_llm
from tests.support.shapes import SEE_IMAGES_WHOLE
from tests.support.vision import VISION_FAMILIES, asking, picture

CHATS = [
    asking(picture(80, 56)),
    asking(picture(30, 100), picture(16, 16)),
    asking(),
    asking(picture(80, 56), picture(130, 130), text="and then"),
]


def budgets(*sizes, **keys):
    return {"compilation_config": {"encoder_cudagraph_token_budgets": sizes, **keys}}


def encoder_replays(llm):
    return {size: n for (kind, size), n in replays(llm.graph_report()).items() if kind == "encoder"}


def of_tokens(rows, columns, seed=0):
    return picture(8 * columns, 8 * rows, seed)


@pytest.fixture(scope="module")
def plainly(tiny_family):
    def run(family, chats):
        flags = {"enforce_eager": True, "enable_prefix_caching": False, "threads": 1}
        return [
            fingerprints(small_llm(tiny_family(family), **flags).chat(chat, exact()))[0]
            for chat in chats
        ]

    return run


@pytest.fixture
def qwen(tiny_family):
    return functools.partial(small_llm, tiny_family("qwen2_5_vl"))


def test_the_window_bound_is_never_exceeded_and_is_reached():
    for side in (1, 2, 3, 4):
        grids = itertools.product(range(1, 25), repeat=2)
        best = [0] * 25  # The most windows in one item, by its tokens.
        for rows, columns in (grid for grid in grids if grid[0] * grid[1] < 25):
            windows = len(image_layout.windows_of(rows, columns, side)[1])
            best[rows * columns] = max(best[rows * columns], windows)
        most = [0] * 25  # The most in the items so far, by their limit on tokens.
        for items in range(1, 7):
            most = [
                max(most[total - own] + best[own] for own in range(total + 1))
                for total in range(25)
            ]
            assert most[1:] == [image_layout.most_windows(t, items, side) for t in range(1, 25)]
    assert image_layout.most_windows(2048, 32, 4) == 536


def test_each_offset_section_is_padded_with_its_own_last_offset():
    shape, backend = EncoderShape(patch_values=1, merge=2, window_side=2), CpuBackend(1)
    sections = image_layout.sections(shape, most_items=4)
    batch = [Encoding(MediaItem(0, 1, n, bytes(4 * n), b""), [*range(n)]) for n in (3, 2)]
    step_buffer = StepBuffer(backend, sections, max_tokens=12)
    step_buffer.upload(image_layout.contents(shape, batch)[0])

    def words(name):
        return np.ravel(backend.read(step_buffer.views[name])()).tolist()

    assert words("item_offsets") == [0, 12, 20, 20, 20]
    assert words("window_offsets") == [0, 8, 12, 20, 20, 20, 20, 20, 20]
    assert words("cache_rows") == [0, 1, 2, 0, 1] + [-1] * 7


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_same_answer_always(tiny_family, plainly, monkeypatch, family):
    def small_steps(tokens):
        if family in SEE_IMAGES_WHOLE:
            return {"max_num_batched_tokens": 74 + tokens, "max_num_seqs": 4}
        return {"max_num_batched_tokens": tokens}

    expected = plainly(family, CHATS)
    for flags in (
        {},
        {"threads": 5, **small_steps(7)},
        {**small_steps(50), "num_gpu_blocks_override": 40, "block_size": 16},
        {"compilation_config": {"cudagraph_mm_encoder": False, "cudagraph_mode": "PIECEWISE"}},
        budgets(
            20, 100, encoder_cudagraph_max_vision_items_per_batch=2, cudagraph_num_of_warmups=1
        ),
    ):
        llm = small_llm(tiny_family(family), **flags)
        for _ in range(2):  # The second time, from cached prefixes and images.
            assert fingerprints(llm.chat(CHATS, exact())) == expected
    monkeypatch.setattr(CpuBackend, "steps_in_flight", 2)
    monkeypatch.setattr(media_capacity, "_MIN_CACHE_TOKENS", 1)
    llm = small_llm(tiny_family(family), **small_steps(20), max_model_len=700)
    assert fingerprints(llm.chat(CHATS * 2, exact())) == expected * 2


def test_images_of_different_requests_share_the_smallest_graph_that_holds_them(qwen):
    llm = qwen()
    llm.chat([asking(of_tokens(5, 6, seed)) for seed in range(3)], exact(1))
    assert encoder_replays(llm) == {128: 1}
    assert llm.graph_report()["encoder_steps"] == {"total": 1, "replayed": 1, "eager": {}}


def test_two_layouts_with_one_total_share_a_graph(qwen, plainly):
    llm = qwen(**budgets(18, 64))
    for grids in ([(2, 2), (2, 3), (2, 4)], [(1, 5), (5, 1), (4, 2)]):
        chats = [asking(*(of_tokens(*grid) for grid in grids))]
        assert fingerprints(llm.chat(chats, exact())) == plainly("qwen2_5_vl", chats)
    assert encoder_replays(llm) == {18: 2}


def test_the_most_windows_that_a_budget_can_have_fit_it(qwen, plainly):
    llm = qwen(**budgets(18, encoder_cudagraph_max_vision_items_per_batch=3))
    chats = [asking(of_tokens(1, 4), of_tokens(4, 1), of_tokens(1, 10))]
    assert fingerprints(llm.chat(chats, exact())) == plainly("qwen2_5_vl", chats)
    assert encoder_replays(llm) == {18: 1}


def test_an_image_that_fits_no_budget_runs_eagerly_and_moves_nothing(qwen, plainly):
    llm = qwen(**budgets(32))
    small, large = asking(of_tokens(3, 4)), asking(of_tokens(15, 17))
    results = []
    for chat in (small, large, small):
        llm._engine.scheduler.start_over()
        results += fingerprints(llm.chat(chat, exact()))
    assert results == plainly("qwen2_5_vl", [small, large, small])
    report = llm.graph_report()
    assert report["encoder_steps"] == {"total": 3, "replayed": 2, "eager": {"image_too_large": 1}}
    assert report["steps"] == {"total": 36, "replayed": 36, "eager": {}}


def test_what_a_large_image_borrows_is_given_back_with_no_collection(qwen, monkeypatch):
    llm, borrowed = qwen(**budgets(32)), []

    def allocate(backend, arenas):
        borrowed.extend(map(weakref.ref, arenas))
        allocate_arenas(backend, arenas)

    monkeypatch.setattr("ritorno.runner.images.allocate_arenas", allocate)
    with collector_paused():
        llm.chat(asking(of_tokens(15, 17), of_tokens(17, 15)), exact(1))
        assert [arena() for arena in borrowed] == [None, None]


def test_with_encoder_graphs_off_the_reason_is_disabled(qwen):
    llm = qwen(compilation_config={"cudagraph_mm_encoder": False})
    llm.chat(CHATS[0], exact(1))
    assert llm.graph_report()["encoder_steps"]["eager"] == {"disabled": 1}
    assert "encoder" not in {graph["kind"] for graph in llm.graph_report()["graphs"]}


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_prefixes_and_embeddings_are_found_by_an_images_content(tiny_family, plainly, family):
    llm = small_llm(tiny_family(family))
    first, other = picture(80, 80), picture(80, 80, seed=1)
    chats = [
        asking(first),
        asking(other),
        asking(first),
        [{"role": "system", "content": "a"}, *asking(first)],
    ]
    results, encoded = [], []
    for chat in chats:
        results += llm.chat(chat, exact())
        encoded.append(llm.graph_report()["encoder_steps"]["total"])
    assert fingerprints(results) == plainly(family, chats)
    whole_blocks = (len(results[0].prompt_token_ids) - 1) // 32 * 32
    assert [result.num_cached_tokens for result in results] == [0, 0, whole_blocks, 0]
    assert encoded == [1, 2, 2, 2]


def test_a_stream_gets_a_token_between_the_tiles_of_anothers_image(tiny_family, monkeypatch):
    llm, steps = small_llm(tiny_family("idefics3")), []
    scheduler = llm._engine.scheduler
    scheduler.media = MediaCache(
        dataclasses.replace(llm._engine.limits.media, step_tokens=40), print
    )
    submit = llm._engine.runner.submit

    def watch(step, masks):
        steps.append((len(step.chunks), len(step.encodings)))
        return submit(step, masks)

    monkeypatch.setattr(llm._engine.runner, "submit", watch)
    llm.chat([asking(), asking(picture(80, 80))], [exact(6), exact(1)])
    assert steps == [(2, 2)] * 5 + [(1, 0)]


@pytest.mark.parametrize(("family", "graphs"), [("idefics3", 50), ("qwen2_5_vl", 52)])
def test_verify_includes_the_encoder(capsys, tiny_family, family, graphs):
    flags = "--num-gpu-blocks-override", 99, "--no-speculate"
    outcome = ritorno(capsys, "graphs", "verify", tiny_family(family), *flags)
    assert (outcome.code, outcome.out) == (
        0,
        f"{graphs} of {graphs} graphs match eager execution\n",
    )


def test_an_encoder_graph_with_frozen_windows_is_named_and_retired(
    qwen, plainly, monkeypatch, caplog
):
    expected = plainly("qwen2_5_vl", [asking(of_tokens(1, 7))])
    faults.freeze_the_windows(monkeypatch)
    llm = qwen(**budgets(8), verify_graphs_every=1)
    assert fingerprints(llm.chat(asking(of_tokens(1, 7)), exact())) == expected
    assert llm.graph_report()["encoder_steps"]["eager"] == {"retired": 1}
    assert "encoder graph of size 8 is wrong at 7 live tokens" in caplog.text
    assert "(SegmentAttention) is the first whose output differs" in caplog.text


def test_show_lists_the_encoders_launches(capsys, tiny_family):
    outcome = ritorno(capsys, "graphs", "show", tiny_family("idefics3"), "--kind", "encoder")
    assert "SegmentAttention" in outcome.out
    assert "encoder graph of size 64" in outcome.out
