"""vLLM's `LLMEngine`, whose caller adds requests and runs each step."""

from dataclasses import replace

from ritorno.api.adapters import LoRARequest
from ritorno.api.local_model import GivenPrompt, LocalModel
from ritorno.api.outputs import RequestOutput, request_output
from ritorno.core.engine_args import EngineArgs
from ritorno.core.errors import RequestError
from ritorno.core.sampling_params import SamplingParams
from ritorno.text.replies.reply import Reply, new_replies


class LLMEngine(LocalModel):
    """It is for one thread."""

    def __init__(self, engine_args: EngineArgs) -> None:
        super().__init__(**vars(engine_args))
        self._requests: dict[str, tuple[str | None, list[Reply]]] = {}
        self._unfinished: dict[int, tuple[str, Reply]] = {}  # By the engine's own id.

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLMEngine":
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: GivenPrompt,
        params: SamplingParams,
        lora_request: LoRARequest | str | None = None,
    ) -> None:
        if request_id in self._requests:
            raise RequestError(f"the request {request_id!r} is still running")
        encoded = self._encode(prompt)
        requests = self._builder_for(lora_request).build(encoded, params)
        replies = new_replies(requests, self._text.tokenizer)
        self._requests[request_id] = encoded.text, replies
        self._unfinished |= {reply.request.id: (request_id, reply) for reply in replies}
        self._engine.add(*requests)

    def abort_request(self, request_ids: str | list[str]) -> None:
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            for reply in self._requests.pop(request_id, (None, []))[1]:
                self._forget(reply)

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def step(self) -> list[RequestOutput]:
        """Return all that there is so far of each request that the step added to."""
        self._engine.require_awake()
        advanced: dict[str, None] = {}
        for event in self._engine.step():
            if event.request_id in self._unfinished:
                request_id, reply = self._unfinished[event.request_id]
                advanced[request_id] = None
                if reply.add(event).finish_reason:
                    self._forget(reply)
        return [*map(self._output, advanced)]

    def _forget(self, reply: Reply) -> None:
        self._unfinished.pop(reply.request.id, None)
        self._engine.abort(reply.request.id)

    def _output(self, request_id: str) -> RequestOutput:
        text, replies = self._requests[request_id]
        if is_finished := all(reply.finish_reason for reply in replies):
            del self._requests[request_id]
        output = request_output(text, replies, [None] * len(replies), self._text.tokenizer)
        return replace(output, request_id=request_id, finished=is_finished)
