"""`LLM`, and the building of requests that it shares with the server."""
