"""lm-eval's `local-completions` client, on a task kept here."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.support.command import serving

QUESTIONS = [
    {"question": "the quick brown", "choices": ["fox", "dog", "tree é"], "answer": 0},
    {"question": "over the lazy", "choices": ["shade", "dog"], "answer": 1},
    {"question": "they rest in the shade of a " * 6, "choices": ["tree", "fox"], "answer": 0},
]


def test_it_scores_as_transformers_does_and_the_same_without_graphs(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # Or it reports each load.
    (tmp_path / "data.json").write_text(json.dumps(QUESTIONS))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "data.json")},
            "cache_dir": str(tmp_path),
        },
        "test_split": "test",
        "doc_to_text": "question",
    }
    choose = {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    write = {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": [*"abcdef"], "max_gen_toks": 6, "do_sample": False},
    }

    def evaluate(model, **arguments):
        samples = lm_eval.simple_evaluate(
            model,
            {"pretrained" if model == "hf" else "model": str(tiny), **arguments},
            tasks=[common | choose | {"task": "choose"}, common | write | {"task": "write"}],
            task_manager=TaskManager(include_defaults=False),
            device="cpu",
            bootstrap_iters=0,
        )["samples"]
        scores = [score for one in samples["choose"] for score, _ in one["filtered_resps"]]
        return scores, [one["filtered_resps"] for one in samples["write"]]

    def served(*flags):
        with serving(tmp_path / "log", tiny, *flags) as (url, _):
            return evaluate("local-completions", base_url=f"{url}/v1/completions", max_length=1024)

    (scores, texts), (expected_scores, expected_texts) = served(), evaluate("hf")
    assert len(scores) == 7
    assert scores == pytest.approx(expected_scores, abs=1e-3)
    assert texts == expected_texts
    assert served("--enforce-eager") == (scores, texts)
