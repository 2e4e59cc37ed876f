"""The pieces of text that every match of a regular expression holds, in RE2's syntax."""

import re
from dataclasses import dataclass, field

_COUNT = "(?:0|[1-9][0-9]{0,2})"
# It knows only what RE2 can read in one way. So it leaves out flags, \Q, codes such as \x41, a
# brace that is no count, and a bracket inside a class.
_TOKEN = re.compile(
    rf"""
      (?P<open> \( (?:\?:)? )
    | (?P<bar> \| )
    | (?: (?P<close> \) )
        | (?P<plain> [^\\.^$|?*+()\[\]{{}}\0] )
        | \\ (?P<escaped> [ -/:-@\[-`{{-~] )
        | [.^$] | \\[dDsSwWbBAznrt] | \\[pP] (?: [A-Z] | \{{\w+\}} )
        | \[ \^?+ \]?+ (?: \\. | [^\\\[\]] )* \]
      )
      (?: (?P<repeat> [?*+] | \{{ {_COUNT} (?:,{_COUNT}?)? \}} ) \?? )?
    """,
    re.VERBOSE,
)
_LINE_FLAGS = re.compile(r"\A\(\?[ms]+\)")
_STARTS_QUICKLY = re.compile(r"(?:\((?:\?:)?)*+(?:\\A|\^|(?:[^\\.\[?]|\\\W)(?![?*]))")


@dataclass
class _Group:
    pieces: list[str] = field(default_factory=lambda: [""])
    """The last one is still growing."""
    has_choice: bool = False

    @property
    def required(self) -> list[str]:
        return [] if self.has_choice else self.pieces


def is_quick(pattern: str) -> bool:
    """Whether RE2 passes over most bytes by itself: from an anchor, or to a first character."""
    is_anchored_at_end = pattern.endswith(("$", r"\z")) and not _LINE_FLAGS.match(pattern)
    return is_anchored_at_end or bool(_STARTS_QUICKLY.match(pattern))


def required_texts(pattern: str) -> list[str]:
    """Text that lacks one of these has no match, if case counts. In doubt, it gives none."""
    groups, rest = [_Group()], _LINE_FLAGS.sub("", pattern)
    while rest:
        if not (token := _TOKEN.match(rest)) or (token["close"] and len(groups) == 1):
            return []
        rest, repeat = rest[token.end() :], token["repeat"] or ""
        is_optional = repeat.startswith(("?", "*", "{0"))
        character = token["plain"] or token["escaped"]
        if token["open"]:
            groups.append(_Group())
        elif token["bar"]:
            groups[-1].has_choice = True
        elif token["close"]:
            inner = groups.pop()
            groups[-1].pieces += [""] if is_optional else [*inner.required, ""]
        else:
            if character and not is_optional:
                groups[-1].pieces[-1] += character
            if repeat or not character:
                groups[-1].pieces.append("")
    return list(dict.fromkeys(filter(None, groups[0].required))) if len(groups) == 1 else []
