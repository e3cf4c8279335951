"""Makes a random model say what a test needs, through the real engine and any real grammar.

A prompt that holds `script(...)` gets the first of its replies, and with each finished turn of the
assistant, the next one.
"""

import json
import re
import zlib

from ritorno.api.barred_tokens import BarringGuide
from ritorno.api.guides import Guides

# In the manner of Qwen3.5: calls in XML, and reasoning that is kept until the user speaks again.
THINKER = """
{%- set ns = namespace(asked=0) %}
{%- for m in messages if m.role == 'user' %}{% set ns.last = m %}{% endfor %}
{%- if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}
{%- for m in messages %}
  {%- if m is sameas ns.last %}{% set ns.asked = 1 %}{% endif %}
  {{- '<s>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' and ns.asked %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- m.content }}
  {%- for call in m.tool_calls or [] %}
    {{- '\\n' * (not loop.first) + '<tool_call>\\n<function=' + call.function.name + '>\\n' }}
    {%- for key, value in call.function.arguments.items() %}
      {{- '<parameter=' + key + '>\\n' }}
      {{- (value if value is string else value | tojson) + '\\n</parameter>\\n' }}
    {%- endfor %}
    {{- '</function>\\n</tool_call>' }}
  {%- endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<s>assistant\\n<think>' + '</think>' * (enable_thinking is false) }}
{%- endif %}"""
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PROGRAM = "import tests.support.scripted as scripted; scripted.install()"


def script(*replies):
    return f"script({zlib.compress(json.dumps(replies).encode()).hex()})"


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


class _Script:
    longest = 10**6

    def __init__(self, tokens, vocab_size):
        self._tokens, self.size_bytes = tokens, -(-vocab_size // 32) * 4

    def allowed_after(self, tokens):
        return 1 << self._tokens[min(len(tokens), len(self._tokens) - 1)]


def scripted_maker(guides, params, client, maker=Guides.maker):
    make = maker(guides, params, client)

    def make_scripted(prompt):
        found = [*re.finditer(r"script\((\w+)\)", prompt.text or "")]
        if not found:
            return make(prompt)
        replies = json.loads(zlib.decompress(bytes.fromhex(found[-1][1])))
        turn = prompt.text.count("<s>assistant", found[-1].end()) - 1
        tokens = guides._tokenizer.encode(replies[min(turn, len(replies) - 1)] + "</s>", False)
        return BarringGuide(make(prompt), _Script(tokens, guides._vocab_size))

    return make_scripted


def install():
    Guides.maker = scripted_maker


def add_markup(folder, template=THINKER, tokens=MARKUP):
    """Give a tiny checkpoint's folder a template, and special tokens for its markup."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder
