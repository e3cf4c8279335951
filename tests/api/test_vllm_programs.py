"""What programs written for vLLM import and call, and the keywords that they give."""

import json

import pytest

from ritorno import EngineArgs, LLMEngine, RequestOutput, RitornoError, SamplingParams, TokensPrompt
from ritorno.sampling_params import StructuredOutputsParams
from ritorno.utils.argparse_utils import FlexibleArgumentParser
from tests.support.checkpoints import edited_copy, random_prompt
from tests.support.models import exact, fingerprints, small_llm
from tests.support.scripted import add_markup

HELLO = [{"role": "user", "content": "hi"}]


def test_an_engine_from_a_parser_gives_step_by_step_what_llm_gives_at_once(tiny):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--own-flag")
    args = parser.parse_args(["--model", str(tiny), "--max_num_seqs", "2", "-tp", "1"])
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args))
    prompt, params = TokensPrompt(prompt_token_ids=[5, 6]), exact(3)
    for name in ("kept", "dropped"):
        engine.add_request(name, prompt, params)
    engine.abort_request("dropped")
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    seen = [(one.request_id, len(one.outputs[0].token_ids), one.finished) for one in outputs]
    assert seen == [("kept", 1, False), ("kept", 2, False), ("kept", 3, True)]
    assert isinstance(outputs[-1], RequestOutput)
    assert fingerprints(outputs[-1:]) == fingerprints(small_llm(tiny).generate(prompt, params))


def test_parameters_the_tokenizer_and_the_profiler(tiny, tmp_path):
    llm = small_llm(tiny, profiler_config={"profiler": "torch", "torch_profiler_dir": tmp_path})
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["fox"]))
    (result,), tokenizer = llm.chat(HELLO, choice), llm.get_tokenizer()
    assert (
        tokenizer.apply_chat_template(HELLO, add_generation_prompt=True) == result.prompt_token_ids
    )
    assert tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True) == "fox"
    llm.start_profile()
    (output,) = llm.generate("a", exact(3, detokenize=False))[0].outputs
    assert (output.text, len(output.token_ids)) == ("", 3)
    assert len(json.loads(llm.stop_profile().read_text())["traceEvents"]) == 3


def test_where_sampling_defaults_come_from(tiny, tmp_path):
    (edited_copy(tiny, tmp_path) / "generation_config.json").write_text(
        '{"top_k": 3, "min_p": 0.5}'
    )

    def defaults(model, **flags):
        params = small_llm(model, **flags).get_default_sampling_params()
        return params.top_k, params.min_p

    assert defaults(tmp_path) == defaults(tiny, generation_config=tmp_path) == (3, 0.5)
    assert defaults(tmp_path, generation_config="vllm") == (0, 0)
    assert defaults(tmp_path, override_generation_config={"top_k": 9}) == (9, 0.5)


def test_another_tokenizer_brings_its_template_and_the_content_format_is_obeyed(tiny, tmp_path):
    add_markup(edited_copy(tiny, tmp_path), "<think>{{ messages[0].content is string }}")
    (tmp_path / "config.json").unlink()
    for form, text in (("string", "True"), ("openai", "False")):
        llm = small_llm(tiny, tokenizer=tmp_path, chat_template_content_format=form)
        assert llm.chat(HELLO, exact(1))[0].prompt == f"<think>{text}"
    assert len(llm.get_tokenizer().encode("<think>")) == 1


def test_a_prompt_takes_no_more_of_a_step_than_the_threshold(tiny):
    llm, prompt = small_llm(tiny, long_prefill_token_threshold=16), random_prompt(40)
    expected = fingerprints(small_llm(tiny).generate(prompt, exact(1)))
    assert fingerprints(llm.generate(prompt, exact(1))) == expected
    assert llm.graph_report()["histogram"]["mixed"] == {"8": 1, "16": 2}


def test_a_download_folder_is_where_a_hub_name_is_looked_for(tiny, tmp_path):
    edited_copy(tiny, tmp_path / "models--nobody--tiny" / "snapshots" / "main")
    assert small_llm("nobody/tiny", download_dir=tmp_path).generate("a", exact(1))[0].finished


def test_the_variables_of_vllm(tiny, tiny_family, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    llm = small_llm(tiny, max_model_len=1100)
    assert len(llm.generate(random_prompt(1090), exact(99))[0].outputs[0].token_ids) == 10
    with pytest.raises(RitornoError, match="the model has 1,024 positions"):
        small_llm(tiny_family("gpt2"), max_model_len=1100)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", str(1 / 1024))
    with pytest.raises(RitornoError, match="the KV cache holds 1,024 tokens"):
        small_llm(tiny, max_model_len=2000, num_gpu_blocks_override=None)


def test_limits_and_claims_that_do_not_hold_are_refused(tiny):
    with pytest.raises(RitornoError, match="logprobs asks for 20; --max-logprobs is 5"):
        small_llm(tiny, max_logprobs=5).generate("a", exact())
    with pytest.raises(RitornoError, match="--quantization awq names a checkpoint's own scheme"):
        small_llm(tiny, quantization="awq")
