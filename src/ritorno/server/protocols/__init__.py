"""One adapter for each protocol. An adapter only translates: a body into a conversation or into
prompts, and the replies' events into JSON."""
