"""Rewrites a Lark grammar so that it matches its sentences as they stand inside a JSON string."""

import json
import re

from ritorno.core.errors import RequestError

_ESCAPED = '"\\\n\r\t\b\f'
_UNESCAPED = r'[^"\\\x00-\x1f]'
_LARK_PARTS = re.compile(
    r"""(?P<comment>(?://|\#).*)
    | (?P<text>"(?:\\.|[^"\\\n])*")(?P<range>\s*\.\.\s*"(?:\\.|[^"\\\n])*")?
    | /(?P<pattern>(?:\\.|[^/\\])+)/(?P<flags>[imsux]*)
    | %import\s+common\s*\.?\s*(?:(?P<name>\w+)(?:\s*->\s*(?P<alias>\w+))?|\((?P<names>[^)]*)\))
    | (?P<other>%(?!ignore)\w+|[~<@])""",
    re.VERBOSE,
)
_PATTERN_PARTS = re.compile(
    r"""\(\?P?<\w+> | \(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)] | \{[\d,\ ]+\} | [()|*+?^$]
    | (?P<atom>\\[pPxuU]\{[^}]*\} | \\x.. | \\u.... | \\[pP]. | \\.
        | \[\^?\]?(?:\\.|\[:\^?\w+:\]|[^\]\\])*\] | .)""",
    re.VERBOSE | re.DOTALL,
)
# The terminals of Lark's `common` that match a character which JSON escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}


def escaped_grammar(grammar: str) -> str:
    return _LARK_PARTS.sub(_escaped_part, grammar)


def _escaped_part(part: re.Match[str]) -> str:
    if part["other"] or "x" in (part["flags"] or ""):
        raise RequestError(f"a tool's grammar cannot have {part[0][:40]} in this dialect", "tools")
    if part["range"]:
        ends = map(json.loads, (part["text"], part["range"].strip(". \t\n")))
        first, last = (f"\\U{ord(end):08x}" for end in ends)
        return f"/{_escaped_pattern(f'[{first}-{last}]')}/"
    if part["text"]:
        escaped = json.dumps(json.loads(part["text"]), ensure_ascii=False)[1:-1]
        return json.dumps(escaped, ensure_ascii=False)
    if part["pattern"]:
        return f"/{_escaped_pattern(part['pattern'], 's' in part['flags'])}/{part['flags']}"
    if part["comment"]:
        return ""
    names = [part["name"]] if part["name"] else re.findall(r"\w+", part["names"])
    return "\n".join(_imported(name, part["alias"] or name) for name in names)


def _imported(name: str, alias: str) -> str:
    if name in _COMMON:
        return f"{alias}: /{_escaped_pattern(_COMMON[name])}/"
    return f"%import common.{name} -> {alias}"


def _escaped_pattern(pattern: str, dot_is_any: bool = False) -> str:
    pieces, groups = [], [dot_is_any]  # For each open group, whether a dot matches a newline.
    for part in _PATTERN_PARTS.finditer(pattern):
        if atom := part["atom"]:
            pieces.append(_escaped_atom(atom, groups[-1]))
            continue
        pieces.append(part[0])
        if part[0] == ")":
            groups = groups[:-1] or groups
        elif part[0].startswith("("):
            is_any = "s" in (part["on"] or "") or (groups[-1] and "s" not in (part["off"] or ""))
            groups = [*groups[: -1 if part[0].endswith(")") else None], is_any]
    return "".join(pieces)


def _escaped_atom(atom: str, dot_is_any: bool) -> str:
    """An atom matches one character. Each that JSON escapes is replaced by its escape."""
    try:
        matcher = re.compile(atom, re.DOTALL * dot_is_any)
        matched = [one for one in _ESCAPED if matcher.fullmatch(one)]
    except re.error:  # Python lacks a class such as \p{L}, which then matches no escape.
        matched = []
    if not matched and len(atom) == 1:
        return atom
    plain = _UNESCAPED if atom == "." else f"[{atom}&&{_UNESCAPED}]"
    escapes = (json.dumps(one)[1:-1].replace("\\", "\\\\") for one in matched)
    return f"(?:{'|'.join([plain, *escapes])})"
