"""Teaches SmolLM2-135M to answer in digits, by REINFORCE on Ritorno's rollouts. It needs torch and
transformers. The argument is the number of updates."""

import sys

import torch
from transformers import AutoModelForCausalLM

from ritorno import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "How many legs has a spider?"}]


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


llm = LLM(MODEL, dtype="float32", logprobs_mode="processed_logprobs", enable_sleep_mode=True)
policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-5)

for update in range(int(sys.argv[1]) if sys.argv[1:] else 8):
    params = SamplingParams(n=16, max_tokens=8, ignore_eos=True, logprobs=0, seed=update)
    (result,) = llm.chat(QUESTION, params)
    llm.sleep(level=2)  # The trainer gets its memory.

    replies = torch.tensor([one.token_ids for one in result.outputs])
    tokens = torch.cat([torch.tensor([result.prompt_token_ids] * len(replies)), replies], 1)
    logits = policy(tokens[:, :-1], logits_to_keep=replies.shape[1]).logits
    logprobs = logits.log_softmax(2).gather(2, replies[..., None]).sum((1, 2))
    rewards = torch.tensor([reward(one.text) for one in result.outputs])
    optimizer.zero_grad()
    (-(rewards - rewards.mean()) / (rewards.std() + 1e-6) * logprobs).mean().backward()
    optimizer.step()

    llm.update_weights(policy.state_dict())
    llm.wake_up()
    gap = logprobs.detach() - torch.tensor([one.cumulative_logprob for one in result.outputs])
    print(f"reward {rewards.mean():.3f}; log probabilities differ by {gap.abs().max():.0e}")
