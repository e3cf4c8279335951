"""Gets a typed answer from `ritorno serve`, through the openai package. It takes a URL."""

import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class City(BaseModel):
    name: str = Field(max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="none")
reply = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Give the capital of Japan and its continent as JSON."}],
    response_format=City,
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))
