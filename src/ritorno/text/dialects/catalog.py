"""Every dialect, and how one is chosen from the flags and the chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from ritorno.core.errors import ConfigError
from ritorno.core.plugins import plugins
from ritorno.text.dialects.description import (
    CallDialect,
    Channels,
    Dialect,
    Elements,
    Literals,
    ReasoningDialect,
    Slot,
    Tags,
    ThinkTags,
)

NAME, ID, ARGUMENTS, OBJECT = Slot.NAME, Slot.ID, Slot.ARGUMENTS, Slot.OBJECT


def _json_list(name: str, signs: tuple[str, ...], opening: str, closing: str = "") -> CallDialect:
    return CallDialect(name, signs, opening, (OBJECT,), closing, between_calls=", ", is_list=True)


HERMES = CallDialect(
    "hermes",
    ("<tool_call>",),
    "<tool_call>",
    ("\n", OBJECT, "\n"),
    "</tool_call>",
    between_sections="\n",
)
# For templates with no sign of a dialect. SmolLM2 was trained on it.
HERMES_LIST = _json_list("hermes_list", (), "<tool_call>", "</tool_call>")
QWEN_XML = replace(
    HERMES,
    name="qwen3_xml",
    signs=("<parameter=",),
    call=("\n<function=", NAME, ">\n", ARGUMENTS, "</function>\n"),
    arguments=Tags("<parameter=", ">\n", "\n</parameter>", "\n"),
)
GLM_4_5 = replace(
    HERMES,
    name="glm45",
    signs=("</arg_key>\n<arg_value>",),
    call=(NAME, "\n", ARGUMENTS),
    arguments=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n"),
)
GLM_4_7 = CallDialect(
    "glm47",
    ("<arg_key>",),
    "<tool_call>",
    (NAME, ARGUMENTS),
    "</tool_call>",
    Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
)
SEED = replace(
    QWEN_XML,
    name="seed_oss",
    signs=("<seed:tool_call>",),
    opening="<seed:tool_call>",
    closing="</seed:tool_call>",
    arguments=Tags("<parameter=", ">", "</parameter>", "\n"),
)


def _hunyuan(sign: str, end: str) -> CallDialect:
    """`end` ends each tag."""
    return CallDialect(
        "hy_v3",
        (sign,),
        f"<tool_calls{end}",
        (f"\n<tool_call{end}", NAME, f"<tool_sep{end}\n", ARGUMENTS, f"</tool_call{end}"),
        f"\n</tool_calls{end}",
        Tags(f"<arg_key{end}", f"</arg_key{end}\n<arg_value{end}", f"</arg_value{end}", "\n"),
        between_calls="",
    )


_OPEN_HUNYUAN = "':opensource'"
HUNYUAN, HUNYUAN_PREVIEW = _hunyuan(_OPEN_HUNYUAN, ":opensource>"), _hunyuan("<tool_sep>", ">")
MINIMAX = CallDialect(
    "minimax_m2",
    ("<minimax:tool_call>",),
    "<minimax:tool_call>",
    ('\n<invoke name="', NAME, '">\n', ARGUMENTS, "</invoke>"),
    "\n</minimax:tool_call>",
    Tags('<parameter name="', '">', "</parameter>", "\n"),
    between_calls="",
)
_M3 = Elements("]<]minimax[>[")
MINIMAX_M3 = CallDialect(
    "minimax_m3",
    (_M3.mark,),
    _M3.opening("tool_call"),
    (f'\n{_M3.start}invoke name="', NAME, '">', ARGUMENTS, f"{_M3.end}invoke>"),
    f"\n{_M3.end}tool_call>",
    _M3,
    between_calls="",
)
MUSE = CallDialect(
    "muse_glimmer",
    ("<atem:invoke",),
    "<atem:function_calls>",
    ('\n<atem:invoke name="', NAME, '">\n', ARGUMENTS, "</atem:invoke>"),
    "\n</atem:function_calls>",
    Tags('<atem:parameter name="', '">', "</atem:parameter>", "\n"),
    between_sections="<|eom|><|start|>assistant",
    header=(" to=", NAME, "<|message|>"),
)
HARMONY = CallDialect(
    "openai",
    ("<|channel|>commentary",),
    "",
    (ARGUMENTS,),
    header=("<|channel|>commentary to=functions.", NAME, " <|constrain|>json<|message|>"),
)
LLAMA = CallDialect(
    "llama3_json",
    ('"parameters": dictionary', "<|python_tag|>"),
    "",
    (OBJECT,),
    between_calls="; ",
    arguments_key="parameters",
    optional_opening="<|python_tag|>",
)
MISTRAL = CallDialect(
    "mistral",
    ("[ARGS]",),
    "[TOOL_CALLS]",
    (NAME, "[ARGS]", ARGUMENTS),
    id_format="{random:.9}",
    id_pattern="[A-Za-z0-9]{9}",
)
MISTRAL_WITH_IDS = replace(
    MISTRAL, signs=("[CALL_ID]",), call=(NAME, "[CALL_ID]", ID, "[ARGS]", ARGUMENTS)
)
MISTRAL_LIST = replace(
    MISTRAL, signs=("[TOOL_CALLS]",), call=(OBJECT,), between_calls=", ", is_list=True
)
GEMMA_4 = CallDialect(
    "gemma4",
    ("<|tool_call>",),
    "<|tool_call>",
    ("call:", NAME, ARGUMENTS),
    "<tool_call|>",
    Literals(assign=":", colon=":", comma=",", raw_quote='<|"|>'),
)
LFM = CallDialect(
    "lfm2",
    ("<|tool_call_start|>", "List of tools: "),
    "<|tool_call_start|>",
    (NAME, ARGUMENTS),
    "<|tool_call_end|>",
    Literals("(", ")", assign="=", true="True", false="False", null="None"),
    between_calls=", ",
    is_list=True,
)
PYTHONIC = replace(LFM, name="pythonic", signs=("[func_name1(",), opening="", closing="")
OLMO = CallDialect(
    "olmo3",
    ("<function_calls>",),
    "<function_calls>",
    (NAME, ARGUMENTS),
    "</function_calls>",
    LFM.arguments,
    between_calls="\n",
)


def _dsml(name: str, section: str) -> CallDialect:
    mark = "\uff5cDSML\uff5c"
    return CallDialect(
        name,
        (f"<{mark}{section}>", f"dsml_token + '{section}>"),
        f"<{mark}{section}>",
        (f'\n<{mark}invoke name="', NAME, '">\n', ARGUMENTS, f"</{mark}invoke>"),
        f"\n</{mark}{section}>",
        Tags(
            f'<{mark}parameter name="',
            '" string="true">',
            f"</{mark}parameter>",
            "\n",
            before_literal='" string="false">',
        ),
        between_calls="",
    )


DEEPSEEK_V3_2, DEEPSEEK_V4 = (
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
)


def _deepseek(word: str) -> str:
    return f"<\uff5ctool\u2581{word.replace(' ', chr(0x2581))}\uff5c>"


_BEGIN, _SEPARATOR, _END = map(_deepseek, ("call begin", "sep", "call end"))
DEEPSEEK_V3_1 = CallDialect(
    "deepseek_v31",
    (_SEPARATOR,),
    _deepseek("calls begin"),
    (_BEGIN, NAME, _SEPARATOR, ARGUMENTS, _END),
    _deepseek("calls end"),
    between_calls="",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    name="deepseek_v3",
    signs=(f"['type'] + '{_SEPARATOR}", f"function{_SEPARATOR}"),
    call=(f"{_BEGIN}function{_SEPARATOR}", NAME, "\n```json\n", ARGUMENTS, f"\n```{_END}"),
    between_calls="\n",
)
KIMI = CallDialect(
    "kimi_k2",
    ("<|tool_calls_section_begin|>",),
    "<|tool_calls_section_begin|>",
    (
        *("<|tool_call_begin|>functions.", NAME, ":", ID),
        *("<|tool_call_argument_begin|>", ARGUMENTS, "<|tool_call_end|>"),
    ),
    "<|tool_calls_section_end|>",
    between_calls="",
    id_format="functions.{name}:{index}",
    id_pattern=r"functions\..+:\d+",
)
GRANITE = _json_list("granite", ("<|tool_call|>",), "<|tool_call|>")
PHI = _json_list("phi4_mini_json", ("functools", "<|/tool|>"), "functools")
NEMOTRON = _json_list("nemotron_json", ("<TOOLCALL>",), "<TOOLCALL>", "</TOOLCALL>")

# The first whose sign a template holds is chosen, so the more particular come first.
CALL_DIALECTS = (
    *(DEEPSEEK_V3_2, DEEPSEEK_V4, HUNYUAN, HUNYUAN_PREVIEW, SEED, MINIMAX_M3),
    *(MUSE, HARMONY, MINIMAX, GEMMA_4, QWEN_XML, GLM_4_5, GLM_4_7, KIMI, DEEPSEEK_V3),
    *(DEEPSEEK_V3_1, MISTRAL_WITH_IDS, MISTRAL, MISTRAL_LIST, NEMOTRON, PHI, GRANITE, HERMES),
    *(OLMO, LFM, PYTHONIC, LLAMA, HERMES_LIST),
)

THINK = ThinkTags("qwen3", ("<think>", "</think>"))
THINK_AND_RESPONSE = ThinkTags(
    "ernie45",
    ("<think></think> and", "\\n<response>\\n"),
    answer_tags=("<response>", "</response>"),
)
REASONING_DIALECTS: tuple[ReasoningDialect, ...] = (
    Channels("muse_glimmer", ("to=self",), " to=self", " to=user", ("<|eom|>", "<|eot|>")),
    Channels(
        "openai_gptoss",
        ("<|channel|>analysis",),
        "<|channel|>analysis",
        "<|channel|>final",
        ("<|end|>", "<|call|>", "<|return|>"),
    ),
    ThinkTags("gemma4", ("<|channel>",), "<|channel>", "<channel|>", label="thought\n"),
    ThinkTags("mistral", ("[THINK]",), "[THINK]", "[/THINK]"),
    ThinkTags(
        "granite",
        ("Here is my thought process:",),
        "Here is my thought process:",
        "Here is my response:",
    ),
    ThinkTags("minimax_m3", ("<mm:think>",), "<mm:think>", "</mm:think>"),
    ThinkTags("seed_oss", ("<seed:think>",), "<seed:think>", "</seed:think>"),
    ThinkTags("hy_v3", (_OPEN_HUNYUAN,), "<think:opensource>", "</think:opensource>"),
    ThinkTags("hy_v3", HUNYUAN_PREVIEW.signs),
    THINK_AND_RESPONSE,
    THINK,
    ThinkTags("deepseek_r1", (), may_omit_opening=True),
)

# vLLM's other names for the same markup.
_CALL_ALIASES = {
    **dict.fromkeys(("ernie45", "granite4", "qwen3_json"), "hermes"),
    **dict.fromkeys(("mimo", "qwen3_coder", "step3p5"), "qwen3_xml"),
    **dict.fromkeys(("ling3", "poolside_v1"), "glm47"),
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "muse": "muse_glimmer",
}
_REASONING_ALIASES = {
    **dict.fromkeys(("deepseek_v3", "glm45", "glm47", "kimi_k2", "ling3", "mimo"), "qwen3"),
    **dict.fromkeys(("deepseek_v4", "nano_v3", "nemotron_v3", "poolside_v1"), "qwen3"),
    **dict.fromkeys(("minimax_m2", "olmo3", "step3", "step3p5"), "deepseek_r1"),
    "muse": "muse_glimmer",
}
_NO_REASONING = "none"

D = TypeVar("D", bound=CallDialect | ReasoningDialect)


def choose_dialect(template: str, call_parser: str | None, reasoning_parser: str | None) -> Dialect:
    """A flag overrides the template. Where one name has several forms, the template picks one."""
    added = [plugin.load() for plugin in plugins("dialects").values()]
    for_calls = [*(one for one in added if isinstance(one, CallDialect)), *CALL_DIALECTS]
    for_reasoning = [
        *(one for one in added if not isinstance(one, CallDialect)),
        *REASONING_DIALECTS,
    ]
    calls = _signed(for_calls, template) or HERMES_LIST
    if call_parser:
        forms = _named(for_calls, _CALL_ALIASES, call_parser, "--tool-call-parser")
        calls = _signed(forms, template) or (MISTRAL if MISTRAL in forms else forms[0])
    reasoning = None if reasoning_parser else _signed(for_reasoning, template)
    if reasoning_parser and reasoning_parser != _NO_REASONING:
        named = _named(for_reasoning, _REASONING_ALIASES, reasoning_parser, "--reasoning-parser")
        reasoning = _signed(named, template) or named[0]
    if calls.header and not isinstance(reasoning, Channels):  # Its calls are messages.
        reasoning = REASONING_DIALECTS[calls is HARMONY]
    return Dialect(calls, reasoning)


def _signed(dialects: Sequence[D], template: str) -> D | None:
    return next((one for one in dialects if any(sign in template for sign in one.signs)), None)


def _named(dialects: Sequence[D], aliases: Mapping[str, str], name: str, flag: str) -> list[D]:
    if found := [one for one in dialects if one.name == aliases.get(name, name)]:
        return found
    names = ", ".join(sorted({*aliases, *(one.name for one in dialects)}))
    raise ConfigError(
        f"{flag} {name[:100]!r} is not supported; leave the flag out to go by the chat template, "
        f"or give one of {names}"
    )
