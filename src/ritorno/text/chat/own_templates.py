"""Chat templates for the families that publish their format only as Python code.

They do not show tools, which are therefore described in a system prompt.
"""

_DEEPSEEK = """\
{#- Calls stand in <|DSML|SECTION>. -#}
{%- set thinks = thinking or enable_thinking -%}
{%- set last = namespace(user=-1) -%}
{%- for message in messages if message.role == "user" %}{% set last.user = message %}{% endfor -%}
{%- set state = namespace(is_current=false) -%}
{{- "<|begin_of_sentence|>" -}}
{%- for message in messages -%}
  {%- set before = loop.previtem.role if loop.previtem else "" -%}
  {%- set after = loop.nextitem.role if loop.nextitem else "" -%}
  {%- set state.is_current = state.is_current or message is sameas last.user -%}
  {%- if message.role == "system" -%}
    {{- message.content -}}
  {%- elif message.role == "assistant" -%}
    {%- if thinks and state.is_current %}{{ message.reasoning_content or "" }}</think>{% endif -%}
    {{- message.content or "" }}<|end_of_sentence|>
  {%- else -%}
    TURN
    {%- if after == "assistant" or (not after and add_generation_prompt) -%}
      {{- OPENING }}{{ "<think>" if thinks and state.is_current else "</think>" -}}
    {%- endif -%}
  {%- endif -%}
{%- endfor -%}"""

_V3_2_TURN = """{%- if message.role == "user" %}<|User|>{{ message.content }}
    {%- else -%}
      {{- "\\n\\n<function_results>" if before != "tool" -}}
      {{- "\\n<result>" ~ message.content ~ "</result>" -}}
      {{- "\\n</function_results>" if after != "tool" -}}
    {%- endif -%}"""
_V4_TURN = """{{- "\\n\\n" if before in ("user", "tool") else "<|User|>" -}}
    {%- if message.role == "user" %}{{ message.content }}
    {%- else %}<tool_result>{{ message.content }}</tool_result>{% endif -%}"""


def _deepseek(section: str, turn: str, opening: str) -> str:
    source = _DEEPSEEK.replace("SECTION", section).replace("TURN", turn)
    source = source.replace("OPENING", opening).replace("_of_sentence", "\u2581of\u2581sentence")
    return source.replace("|", "\uff5c")


OWN_TEMPLATES = {
    "deepseek_v32": _deepseek(
        "function_calls", _V3_2_TURN, '"<|Assistant|>" if message.role == "user" else "\\n\\n"'
    ),
    "deepseek_v4": _deepseek("tool_calls", _V4_TURN, '"<|Assistant|>"'),
}
"""By `model_type`."""
