"""Embeds, reranks and answers through one server.

ritorno serve --config examples/retrieval.yaml
python examples/retrieval.py [URL]
"""

import sys

import numpy as np
from openai import OpenAI

NOTES = [
    "The greenhouse is watered at six in the morning.",
    "The library closes at nine in the evening, and opens at ten.",
    "The library's cat is called Marmalade.",
    "Bicycles are parked behind the bakery.",
    "The bakery's cat sleeps in the window.",
]
QUESTION = "What is the name of the library's cat?"

url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="unused")

embedded = client.embeddings.create(model="embed", input=[QUESTION, *NOTES])
question, *notes = (np.array(one.embedding) for one in embedded.data)
nearest = [NOTES[at] for at in np.argsort(notes @ question)[-3:]]

# OpenAI's API has no reranking, so its client has no method for this route.
body = {"model": "rerank", "query": QUESTION, "documents": nearest, "top_n": 1}
best = client.post("/rerank", body=body, cast_to=object)["results"][0]["document"]["text"]
print("Found:", best)

messages = [{"role": "user", "content": f"{best}\n\n{QUESTION}"}]
answer = client.chat.completions.create(
    model="chat", messages=messages, temperature=0, max_tokens=40
)
print("Answer:", answer.choices[0].message.content)
