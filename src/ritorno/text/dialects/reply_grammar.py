"""The grammar of a reply that must, or may, call tools, or whose answer has markup around it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from ritorno.core.errors import RequestError
from ritorno.text.chat.conversation import Tool
from ritorno.text.dialects.argument_grammar import ArgumentGrammar
from ritorno.text.dialects.description import CallDialect, Channels, Dialect, Piece, Slot
from ritorno.text.dialects.lark import ANY_TEXT, Rules, Splitter, either
from ritorno.text.dialects.literals import quoted
from ritorno.text.dialects.reasoning import Start
from ritorno.text.grammars.schemas import enforceable, refuse_unenforced
from ritorno.text.grammars.source import ANSWER

Answer = Literal["none", "free", "constrained"]


def reply_grammar(
    dialect: Dialect,
    split: Splitter,
    tools: Sequence[Tool],
    repeats: bool,
    answer: Answer,
    start: Start,
) -> str:
    """The reply is calls to the tools, or else an answer. If `start` is not the answer, reasoning
    may come first."""
    rules, calls, reasoning = Rules(split), dialect.calls, dialect.reasoning
    options = []
    if answer == "none":  # A call that is required is always held to its schema.
        tools = [replace(tool, is_strict=True) for tool in tools]
    if tools:
        options.append(_sections(rules, calls, tools, repeats))
    answer_rule = {"free": rules.rule(ANY_TEXT), "constrained": ANSWER}.get(answer)
    if isinstance(reasoning, Channels):
        if answer_rule and start is not Start.IN_ANSWER:
            answer_rule = f"{rules.literal(reasoning.answer_header + reasoning.body)} {answer_rule}"
    elif answer == "free" and tools and not calls.opening:
        # A call is known only by how the reply begins, so an answer must begin otherwise.
        answer_rule = rules.rule(_text_unlike_a_call(calls, split))
        options[0] = f"{rules.rule(rules.literal(calls.optional_opening))}? {options[0]}"
    elif answer == "free" and tools:
        # The text runs up to the first opening, which the calls then go on from.
        opened = _sections(rules, calls, tools, repeats, is_open=True)
        options = [f"{rules.text_before(calls.opening)} {opened}"]
    ending = either([*options, answer_rule] if answer_rule else options)
    if start is Start.IN_ANSWER or not reasoning:
        return rules.grammar(ending)
    if isinstance(reasoning, Channels):
        opening = reasoning.reasoning_header + reasoning.body
        thought = rules.text_before(reasoning.endings[0] + reasoning.next_message)
    else:
        opening, thought = reasoning.opening, rules.text_before(reasoning.closing)
    if start is Start.BEFORE_REASONING:
        thought = f"({rules.literal(opening)} {thought})?"
    return rules.grammar(f"{thought} {ending}")


def _text_unlike_a_call(dialect: CallDialect, split: Splitter) -> str:
    marker = split(dialect.optional_opening)[:1]  # No pattern matches an added token.
    firsts = "\\[{" + "".join(one[0] for one in marker if isinstance(one, str))
    return f"/\\s*([^\\s{firsts}](?s:.*))?/"


def _sections(
    rules: Rules, dialect: CallDialect, tools: Sequence[Tool], repeats: bool, is_open: bool = False
) -> str:
    calls = {tool.name: _call(rules, dialect, tool) for tool in tools}
    brackets = "[]" if dialect.is_list else ("", "")
    opening, closing = rules.literal(dialect.opening), rules.literal(dialect.closing)

    def inside(call: str) -> str:
        if repeats and dialect.between_calls is not None:
            call += f" ({rules.literal(dialect.between_calls)} {call})*"
        return f"{rules.literal(brackets[0])} {call} {rules.literal(brackets[1])} {closing}"

    if dialect.header:
        section = first = rules.rule(
            either(
                f"{_filled(rules, dialect.header, {Slot.NAME: name})} {opening} {inside(call)}"
                for name, call in calls.items()
            )
        )
    else:
        opened = rules.rule(inside(rules.rule(either(calls.values()))))
        section = f"{opening} {opened}"
        first = opened if is_open else section
    if repeats and dialect.between_calls is None and dialect.opening:
        return f"{first} ({rules.literal(dialect.between_sections)} {section})*"
    return first


def _call(rules: Rules, dialect: CallDialect, tool: Tool) -> str:
    try:
        schema, unenforced = enforceable(tool.parameters, closes_objects=True)
        grammar = ArgumentGrammar(rules, schema)
        if tool.grammar is None:
            arguments = grammar.arguments(dialect.arguments)
        else:
            arguments = grammar.free_form(tool.grammar, dialect.arguments)
    except RequestError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as problem:
        message = f"the parameters of {tool.name!r} are not a valid schema: {problem}"
        raise RequestError(message, "tools") from None
    if tool.is_strict:
        refuse_unenforced(unenforced | grammar.unenforced, f"the tool {tool.name!r}")
    head = rules.literal(f'{{"name": {quoted(tool.name)}, "{dialect.arguments_key}": ')
    slots = {
        Slot.NAME: tool.name,
        Slot.ID: "/[A-Za-z0-9]{1,9}/",
        Slot.ARGUMENTS: arguments,
        Slot.OBJECT: f'{head} {arguments} "}}"',
    }
    return rules.rule(_filled(rules, dialect.call, slots))


def _filled(rules: Rules, pieces: Sequence[Piece], slots: Mapping[Slot, str]) -> str:
    """A name is joined to the text around it. The lexer does not go back, so a name that began
    another one would otherwise be out of reach."""
    parts, text = list[str](), ""
    for piece in pieces:
        if isinstance(piece, str) or piece is Slot.NAME:
            text += piece if isinstance(piece, str) else slots[piece]
        else:
            parts, text = [*parts, rules.literal(text), slots[piece]], ""
    return " ".join([*parts, rules.literal(text)])
