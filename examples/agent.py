"""A tool call and its result, over the Responses API. It needs the openai package, and a server:

ritorno serve HuggingFaceTB/SmolLM2-1.7B-Instruct
python examples/agent.py [URL]
"""

import json
import sys

from openai import OpenAI

STOCK = {"apples": 42, "pears": 7}
TOOL = {
    "type": "function",
    "name": "count_stock",
    "description": "Gives how many of a fruit are in stock.",
    "parameters": {
        "type": "object",
        "properties": {"fruit": {"type": "string", "enum": [*STOCK]}},
        "required": ["fruit"],
    },
    "strict": True,
}

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="unused")
options = {"model": client.models.list().data[0].id, "tools": [TOOL], "temperature": 0}

question = "How many apples are in stock?"
response = client.responses.create(input=question, tool_choice="required", **options)
results = []
for call in (item for item in response.output if item.type == "function_call"):
    fruit = json.loads(call.arguments)["fruit"]
    print(f"{call.name}({fruit!r}) = {STOCK[fruit]}")
    output = json.dumps({fruit: STOCK[fruit]})
    results.append({"type": "function_call_output", "call_id": call.call_id, "output": output})

# A model this small would often call the tool again, so it is now told to answer.
request = {"role": "user", "content": "Now answer my question in one plain sentence."}
answer = client.responses.create(
    input=[*results, request], previous_response_id=response.id, tool_choice="none", **options
)
print(answer.output_text)
