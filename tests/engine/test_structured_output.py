"""Grammars hold random models, which would never keep to one by themselves."""

import json
import re

import jsonschema
import pytest

from ritorno import SamplingParams
from ritorno.core.errors import RequestError
from tests.support.models import exact, fingerprints, small_llm

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "sizes": {"type": "array", "items": {"enum": [1, 22]}, "minItems": 4, "maxItems": 9},
        "kind": {"enum": ["the quick brown fox", "é"]},
    },
    "required": ["name", "sizes", "kind"],
    "additionalProperties": False,
}
# Each with what a reply must pass.
CONSTRAINTS = [
    ({"json": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    ({"regex": r"([0-9]{2}-){5}é"}, lambda text: re.fullmatch(r"([0-9]{2}-){5}é", text)),
    ({"choice": ['a "b"', "🙂", "c|d"]}, lambda text: text in ('a "b"', "🙂", "c|d")),
    ({"grammar": 'root ::= "(" root ")" | "x"'}, lambda text: re.fullmatch(r"\(*x\)*", text)),
    ({"grammar": 'start: "a" | "b" start'}, lambda text: re.fullmatch("b*a", text)),
    (None, lambda text: True),
]
PROMPTS = ['{"sizes": [1, 22, 1, 22], "kind": "the quick brown fox"}'] * 2 * len(CONSTRAINTS)
PARAMS = [
    exact(150, seed=seed, ignore_eos=False, structured_outputs=constraint)
    for seed in range(2)
    for constraint, _ in CONSTRAINTS
]


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_replies_keep_to_their_grammars_inside_graphs_and_nothing_changes_them(tiny_family, family):
    folder = tiny_family(family)
    llm = small_llm(folder)
    results = llm.generate(PROMPTS, PARAMS)
    for result, (constraint, is_valid) in zip(results, CONSTRAINTS * 2, strict=True):
        assert is_valid(result.outputs[0].text)
        assert result.outputs[0].finish_reason == "stop" or not constraint
    assert llm.graph_report()["steps"]["eager"] == {}
    alone = [llm.generate(*pair)[0] for pair in zip(PROMPTS, PARAMS, strict=True)]
    assert fingerprints(alone) == fingerprints(results)

    drafts = {"num_speculative_tokens": 3, "adaptive": False}
    for flags in (
        {"enforce_eager": True},
        {"verify_graphs_every": 3},
        {"num_gpu_blocks_override": 9, "max_model_len": 256, "max_num_batched_tokens": 24},
        {"speculative_config": drafts | {"method": "ngram", "prompt_lookup_min": 1}},
        {
            "speculative_config": drafts
            | {"method": "draft_model", "model": str(tiny_family("llama"))}
        },
    ):
        other = small_llm(folder, **flags).generate(PROMPTS, PARAMS)
        assert fingerprints(other) == fingerprints(results), flags
        if "speculative_config" in flags:
            assert sum(one.outputs[0].num_accepted_tokens for one in other[:2]) > 0


def test_each_choice_follows_the_grammar_by_itself(tiny):
    params = SamplingParams(n=6, seed=0, structured_outputs={"regex": "[a-z]{4}"})
    texts = {one.text for one in small_llm(tiny).generate("a", params)[0].outputs}
    assert len(texts) == 6
    assert all(re.fullmatch("[a-z]{4}", text) for text in texts)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json": {"type": "nothing"}}, "not valid"),
        ({"json": {"$ref": "#/nothing"}}, "not valid"),
        ({"json": "{"}, "not valid"),
        ({"regex": "a", "choice": ["a"]}, "just one"),
        ({"regexp": "a"}, "regexp"),
    ],
)
def test_a_constraint_that_cannot_be_honoured_is_refused(tiny, constraint, message):
    with pytest.raises(RequestError, match=message):
        small_llm(tiny).generate("a", SamplingParams(structured_outputs=constraint))
