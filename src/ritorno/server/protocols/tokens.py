"""/tokenize and /detokenize."""

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_COUNTED_TOKENS, require_at_most
from ritorno.server.answer import Json
from ritorno.server.protocols.bodies import DetokenizeBody, TokenizeBody
from ritorno.server.served_model import ServedModel


def tokenize(body: TokenizeBody, model: ServedModel) -> Json:
    text, max_model_len = model.text, model.builder.max_model_len
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages", "prompt")
    if body.prompt is None:
        prompt = model.counted(body.conversation_of(body.messages or [], text.chat))
    else:
        special = body.add_special_tokens is not False
        prompt = text.prompts.of_text(body.prompt, max_model_len, special, only_counts=True)
    names = [*map(text.tokenizer.token_text, prompt.tokens)] if body.return_token_strs else None
    content: Json = {"count": len(prompt.tokens), "max_model_len": max_model_len}
    return content | {"tokens": prompt.tokens, "token_strs": names}


def detokenize(body: DetokenizeBody, model: ServedModel) -> Json:
    most = max(model.builder.max_model_len, MAX_COUNTED_TOKENS)
    require_at_most("tokens", len(body.tokens), most, "ids")
    return {"prompt": model.text.tokenizer.decode(model.builder.checked_ids(body.tokens, "tokens"))}
