"""Requests that are far larger or costlier than usual."""

import json

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = {"role": "user", "content": "a"}
AMBIGUOUS_GRAMMAR = "start: e\ne: e e | CH\nCH: /[a-z ]/"


def chained_schema(length):
    """Each definition has a property that refers to the next."""
    definitions = {
        f"d{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}}
        for n in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


def chained_rules(length):
    rules = [f'r{n}: "a" r{n + 1}' for n in range(length)]
    return "\n".join(["start: r0", *rules, f'r{length}: "b"'])


def agent_request(tools, turns):
    """A conversation of calls and their results, each turn about a kilobyte."""
    properties = {f"field{n}": {"type": "string", "description": "the fox " * 9} for n in range(8)}
    schema = {"type": "object", "properties": properties, "required": ["field0"]}
    messages = [{"role": "user", "content": "the quick brown fox"}]
    for turn in range(turns):
        function = {"name": f"tool{turn % tools}", "arguments": '{"field0": "the lazy dog"}'}
        call = {"id": f"call{turn}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "over the lazy dog " * 50},
        ]
    functions = [
        {"name": f"tool{n}", "description": "a tree " * 40, "parameters": schema}
        for n in range(tools)
    ]
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": function} for function in functions],
    }


def chat(**fields):
    return {"messages": [HELLO], **fields}


def call_with(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return chat(messages=[{"role": "assistant", "tool_calls": [call]}])


# Each body is made only when its test runs, since some take megabytes.
PAST_A_LIMIT = {
    "body": (COMPLETIONS, lambda: b" " * (64 << 20) + b"{}", "67,108,864 bytes"),
    "text of a body": (COMPLETIONS, lambda: {"prompt": "a" * 30_000_000}, "16,777,216"),
    "nesting": (COMPLETIONS, lambda: b'{"a":' + b"[" * 10**6, "100 levels"),
    "values": (COMPLETIONS, lambda: {"prompt": [1] * 3_000_000}, "2,097,152 values"),
    "objects": (CHAT, lambda: chat(unknown=[{}] * 600_000), "524,288 strings, arrays"),
    "nesting in a call": (CHAT, lambda: call_with("[" * 10**5), "100 levels"),
    "objects in a call": (CHAT, lambda: call_with(json.dumps([{}] * 600_000)), "524,288"),
    "nesting in a schema": (
        CHAT,
        lambda: chat(structured_outputs={"json": "[" * 10**5}),
        "100 levels",
    ),
    "characters": (COMPLETIONS, lambda: {"prompt": "the fox " * 750_000}, "1,048,576"),
    "characters of a chat": (
        CHAT,
        lambda: chat(messages=[HELLO | {"content": "a" * 10**4}] * 600),
        "1,048,576",
    ),
    "tokens": (COMPLETIONS, lambda: {"prompt": "the fox " * 100_000}, "--max-model-len is 300"),
    "counted characters": ("/tokenize", lambda: {"prompt": "a" * 6_000_000}, "1,048,576"),
    "counted tokens": ("/tokenize", lambda: {"prompt": "é" * 500_000}, "262,144 tokens"),
    "decoded tokens": ("/detokenize", lambda: {"tokens": [5] * 300_000}, "262,144"),
    "prompts": (COMPLETIONS, lambda: {"prompt": ["a"] * 1025}, "1,024"),
    "choices": (COMPLETIONS, lambda: {"prompt": "a", "n": 129}, "128"),
    "all choices": (COMPLETIONS, lambda: {"prompt": ["a"] * 33, "n": 128}, "4,096"),
    "echo": (
        COMPLETIONS,
        lambda: {"prompt": [[5] * 250] * 32, "n": 128, "prompt_logprobs": 20},
        "8,388,608",
    ),
    "messages": (CHAT, lambda: chat(messages=[HELLO] * 16_385), "16,384"),
    "tools": (CHAT, lambda: chat(tools=[{}] * 2049), "2,048"),
    "documents": (CHAT, lambda: chat(documents=[{}] * 16_385), "16,384"),
    "stop strings": (CHAT, lambda: chat(stop=["a"] * 65_537), "65,536"),
    "a stop string": (CHAT, lambda: chat(stop="a" * 1025), "1,024"),
    "stop tokens": (CHAT, lambda: chat(stop_token_ids=[1] * 1025), "1,024"),
    "biases": (CHAT, lambda: chat(logit_bias=dict.fromkeys(range(1025), 1)), "1,024"),
    "named tokens": (CHAT, lambda: chat(logprobs=True, logprob_token_ids=[1] * 257), "256"),
    "salt": (CHAT, lambda: chat(cache_salt="a" * 1025), "1,024"),
    "grammar": (CHAT, lambda: chat(structured_outputs={"regex": "a" * (2**20 + 1)}), "1,048,576"),
}
