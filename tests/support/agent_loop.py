"""An agent's conversation in each protocol, answered in this process."""

import os
from dataclasses import dataclass

import msgspec

from ritorno.api.drive import drive
from ritorno.server.routes import MODEL_ROUTES
from tests.support.scripted import script, xml_call

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Chat:
    path = "/v1/chat/completions"

    def __init__(self, functions):
        self.history, self.functions = [], functions

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    def body(self):
        tools = [{"type": "function", "function": one} for one in self.functions]
        return {"messages": self.history, "tools": tools}

    def take(self, response, result):
        self.history.append(message := response["choices"][0]["message"])
        for call in message.get("tool_calls", ()):
            self.history.append({"role": "tool", "tool_call_id": call["id"], "content": result})


class Responses(Chat):
    path = "/v1/responses"

    def body(self):
        return {"input": self.history, "tools": [{"type": "function", **f} for f in self.functions]}

    def take(self, response, result):
        self.history += response["output"]
        for call_id in (item["call_id"] for item in response["output"] if "call_id" in item):
            output = {"type": "function_call_output", "call_id": call_id, "output": result}
            self.history.append(output)


class StoredResponses(Responses):
    previous = None

    def body(self):
        return super().body() | {"previous_response_id": self.previous}

    def take(self, response, result):
        self.previous, self.history = response["id"], []
        super().take(response, result)
        del self.history[: len(response["output"])]


class Messages(Chat):
    path = "/v1/messages"

    def body(self):
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in self.functions
        ]
        return {"messages": self.history, "tools": tools, "max_tokens": 1000}

    def take(self, response, result):
        self.history.append({"role": "assistant", "content": response["content"]})
        results = [
            {"type": "tool_result", "tool_use_id": block["id"], "content": result}
            for block in response["content"]
            if block["type"] == "tool_use"
        ]
        self.history += [{"role": "user", "content": results}] * bool(results)


PROTOCOLS = Chat, Responses, StoredResponses, Messages


@dataclass
class Turn:
    prompt_tokens: int
    cached_tokens: int
    unchanged_tokens: int
    """The longest start of its prompt that an earlier turn has computed."""


def run_loop(engine, model, protocol, turns=20, calls_in_a_row=4):
    """For a model under `scripted.THINKER` that `scripted` steers."""
    agent = protocol([{"name": "weather", "description": "The sky.", "parameters": SCHEMA}])
    computed, results = [[]], []
    for turn in range(turns):
        if turn % (calls_in_a_row + 1) == 0:
            thoughts = [f"the fox {'jumps ' * (n + turn)}</think>" for n in range(calls_in_a_row)]
            calls = [one + xml_call("weather", city="Oslo") for one in thoughts]
            agent.say(script(*calls, "they rest</think>In the shade."))
        body = msgspec.json.decode(msgspec.json.encode(agent.body()))
        answer = MODEL_ROUTES[agent.path].answer(body, model)
        drive(engine, answer.replies, lambda delta: None)
        agent.take(msgspec.json.decode(msgspec.json.encode(answer.whole())), "a tree " * turn)
        (reply,) = answer.replies
        prompt = reply.request.prompt
        unchanged = max(len(os.path.commonprefix([prompt, earlier])) for earlier in computed)  # noqa: RUF071
        computed.append(prompt + reply.tokens[:-1])
        results.append(Turn(len(prompt), reply.cached_tokens, unchanged))
    return results
