"""Find the credentials in logged text, and replace each with a numbered mask.

A log holds JSON inside JSON, so the patterns allow for escaped quotes and line breaks. A mask
replaces only whole escapes inside a string, so a tool call stays valid JSON.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..errors import UserError
from ..redaction import is_ordinary, is_secret
from .log import Log, Pair

Span = tuple[int, int]

# Keys and tokens that their prefix gives away. Lengths are lower limits: providers change them.
TOKENS = [
    r"sk-(?=[\w-]{0,99}[A-Z0-9]{2}|[\w-]{0,99}[a-z][A-Z0-9])[\w-]{20,}",  # OpenAI, Anthropic, ...
    r"(?:gsk_|xai-|pplx-|r8_|hf_|npm_|gh[pousr]_|dop_v1_|shpat_|whsec_|dapi)[A-Za-z0-9]{30,}",
    r"(?:github_pat_|glpat-|nvapi-|AIza|GOCSPX-|ya29\.|pypi-Ag|hv[sb]\.|AGE-SECRET-KEY-)[\w-]{20,}",
    r"[sr]k_(?:live|test|prod)_\w{16,}",  # Stripe
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b|ABSK[\w+/]{100,}=*",  # AWS
    r"(?:xox[a-z]|xapp)-\d[\w-]{10,}",  # Slack
    r"SG\.[\w-]{20,}\.[\w-]{30,}",  # SendGrid
    r"(?<!-)eyJ[\w-]{10,}\.ey[\w-]{10,}\.[\w-]*",  # a JSON Web Token
]
TOKEN = re.compile(rf"(?:\b|(?<=\\[nrt]|\dm))(?:{'|'.join(TOKENS)})")  # also after \n or a colour
# TOKEN is slow, so it is tried only on stretches of 16 or more characters that a token may have.
# These are found in a copy of the text that has an x for each. Encoding makes the non-ASCII ones ?.
AS_X = bytes(ord("x" if re.match(r"[\w.+/=?-]", chr(code)) else " ") for code in range(256))
STRETCH = re.compile(b"x" * 16 + b"x*")  # A literal prefix is searched for quickly.
BASE64_LINE = r"[A-Za-z0-9+/=]{40,}+"
GAP = r'(?:(?!":)[^\[\]{}])'  # between a private key's lines, within one JSON value
WORD = r"[^\s\"'`\\]"
# Each has a text that must be present, which is quick to find. The group is the credential.
PLACES = [
    (  # Line numbers or quotes may stand between its lines, and its end may be cut off.
        "PRIVATE KEY",
        rf"BEGIN[A-Z ]{{0,20}} PRIVATE KEY(?: BLOCK)?-----({GAP}{{0,160}}?{BASE64_LINE}"
        rf"(?:{GAP}{{1,30}}?{BASE64_LINE})*+(?:{GAP}{{0,120}}?(?=-----END))?)",
    ),
    ("://", r"://[^\s\"'\\/:@]{0,100}:(?![$<{%*\[]\W*[A-Za-z_]|\d+[?#])([^\s\"\\/]{1,200})@"),
    ("hooks.slack.com", r"hooks\.slack\.com/\w+/([\w/]{20,})"),
    ("earer ", r"[Bb]earer ((?=[\w.~+/-]{0,99}\d)[\w.~+/-]{12,}=*)"),
    ("curl ", rf"curl [^\n]{{0,300}}?(?<= )(?:-u|--user) ?\\?[\"']?[\w.@-]+:(?![$<\[])({WORD}+)"),
    ("mysql", rf"mysql\w* [^\n]{{0,200}}?(?<= )-p'?(?![$<\[])({WORD}+)"),
    ("sshpass", rf"sshpass -p ?\\?[\"']?(?![$<\[])({WORD}+)"),
    # A .netrc file
    ("login ", rf"login \S{{1,99}}(?:\s|\\n)+password (?=\S{{0,99}}\d)(?![$<\[])({WORD}+)"),
]  # fmt: skip
PATTERNS = [(sign, re.compile(pattern)) for sign, pattern in PLACES]

# An assignment is found from the telling word of its name, which `is_secret` then judges whole.
WORDS = "pass pwd secret token key auth credential cookie sig".split()
TELLING = re.compile("|".join(WORDS))
NAME_START = re.compile(r"(?<!\\)[\w.-]*+\Z")
ASSIGNED = re.compile(
    r"[\w.-]{0,60}+(?P<sign>(?P<key>\\*+[\"']\]?)?(?:: ?str)?[ \t]{0,20}(?:=>|:=|[:=])[ \t]{0,20}"
    r"|>(?=[^<>]{1,200}</)| is | )"
    r"(?:b?(?P<quote>\\*+[\"'`])(?![\s,:}\]])(?:(?:Bearer|Basic|[Tt]oken) )?"
    r"(?P<quoted>(?:(?!(?P=quote))(?:[^\n\"\\]|\\[^n])){1,4000}+)(?=(?P=quote))"
    r"|(?(key)(?!))(?:(?:Bearer|Basic|[Tt]oken) )?(?P<bare>[^\s\"'`\\,;<>()\[\]{}]{1,4000}+))"
)
# These names hold a secret whatever its form. Under `key` or `token`, it must look random.
SURE_NAME = re.compile(
    r"(?i:(?:passw(?:or)?d|passphrase|[_-]pwd|secret|authorization"
    r"|(?:api|access|auth|secret|private|refresh|bot)[_-]?(?:key|token))\d*)\Z|_(?:TOKEN|PASS)\Z"
)
SHELL_VALUE = re.compile(rf"{WORD}{{1,4000}}+")
NEXT_PARAMETER = re.compile(r"&\w+=")  # of a URL
RANDOM = re.compile(r"(?=[a-z]{0,99}\d)(?=\d{0,99}[a-z])[a-z\d]{12}", re.IGNORECASE)
BASE64 = re.compile(r"(?=.*[A-Z])(?=.*\d)[A-Za-z\d+/]{40,}=*")  # It may start like a path.
# A variable, a template's slot, a flag, a path, an address or a mask.
REFERENCE = re.compile(r"\$[{(]|\$[A-Za-z_]+\Z|\$[A-Z_\d]+\Z|[<{\[%=]|--|[.~]*/|\w+://|[\Wx]+\Z")
IDENTIFIER = re.compile(r"[*&!]*(?:[A-Za-z_]+|[A-Za-z_]\w*(?:[?!]?\.[A-Za-z_]\w*)+)[:?!]*")
NOT_A_VALUE = re.compile(
    r"(?i).*(?:passw|secret|token|key|_|\.)|(?:none|null|true|false|string|bytes|text|value"
    r"|undefined|required|optional|boolean|await|lambda|self|this)\b"
)


@lru_cache(maxsize=4096)
def is_telling(name: str) -> bool:
    return bool(SURE_NAME.search(name)) or is_secret(name)


def is_credential(name: str, sign: str, value: str, is_quoted: bool, after: str) -> bool:
    """Tell a literal from the code and the prose that also follow such names."""
    if len(value) < 4 or (REFERENCE.match(value) and not BASE64.fullmatch(value)):
        return False
    if (sign == " " and not name.startswith("--")) or (not is_quoted and after in ("(", "[")):
        return False
    is_word = not is_quoted and IDENTIFIER.fullmatch(value)
    if not SURE_NAME.search(name):
        return not is_word and " " not in value and bool(RANDOM.search(value[:200]))
    if is_quoted:  # Words with spaces are a description, unless they are a pass phrase.
        is_prose = " " in value and ("pass" not in name.lower() or "passw" in value.lower())
        return not is_prose and not (value.isupper() and "_" in value)  # a variable's name
    if not is_word:
        return "pass" in name.lower() or not value.isdigit()
    # A plain word is a literal in a shell or a settings file, and a variable in code.
    ends_line = after in ("", "\n", "\r", "\\", '"')
    in_settings = ends_line or name.startswith("--") or (sign == "=" and after in " ;'")
    return in_settings and sign != " is " and "self." not in name and not NOT_A_VALUE.match(value)


def assigned_value(text: str, name: str, found: re.Match[str]) -> str:
    """Return the value of an assignment if it is a credential, and otherwise nothing."""
    value, is_quoted = found["quoted"] or found["bare"].rstrip("."), bool(found["quoted"])
    if not is_quoted and name.isupper() and found["sign"] == "=":  # as in a .env file
        whole = SHELL_VALUE.match(text, found.start("bare"))
        if whole and not whole[0].endswith(tuple("([,)")):
            value, is_quoted = whole[0], True
    elif not is_quoted:
        value = NEXT_PARAMETER.split(value, maxsplit=1)[0]
    after = text[found.end() : found.end() + 1]
    return value if is_credential(name, found["sign"], value, is_quoted, after) else ""


def assigned_spans(text: str) -> Iterator[Span]:
    lower = text.encode("ascii", "replace").lower().decode()  # unlike str.lower, keeps the length
    if not any(word in lower for word in WORDS):  # much quicker than the pattern
        return
    done = 0
    for word in TELLING.finditer(lower):
        if word.start() >= done and (found := ASSIGNED.match(text, word.end())):
            first = NAME_START.search(text, max(word.start() - 60, 0), word.start()) or word
            name = text[first.start() : found.start("sign")]
            if is_telling(name) and (value := assigned_value(text, name, found)):
                start = found.start("quoted" if found["quoted"] else "bare")
                done = start + len(value)
                yield start, done


def spans(text: str) -> list[Span]:
    """Where the credentials are, in order. Those that overlap are joined."""
    found = [m.span(1) for sign, p in PATTERNS if sign in text for m in p.finditer(text)]
    for stretch in STRETCH.finditer(text.encode("ascii", "replace").translate(AS_X)):
        found += [token.span() for token in TOKEN.finditer(text, *stretch.span())]
    joined: list[Span] = []
    for start, stop in sorted([*found, *assigned_spans(text)]):
        if joined and start < joined[-1][1]:
            start, last = joined.pop()
            stop = max(stop, last)
        joined.append((start, stop))
    return joined


class Masker:
    """Masks one run at a time, and counts the different credentials of all."""

    def __init__(self) -> None:
        self.found: set[str] = set()

    def masked(self, texts: Iterable[str]) -> dict[str, str]:
        """Return each text's masked form. Different texts stay different.

        A credential that one text gives away is also masked where another only mentions it.
        """
        masks: dict[str, str] = {}
        result = {}
        for text in dict.fromkeys(texts):
            parts, done = [], 0
            for start, stop in spans(text):
                mask = masks.setdefault(text[start:stop], f"[redacted-{len(masks) + 1}]")
                parts += [text[done:start], mask]
                done = stop
            result[text] = "".join(parts) + text[done:]
        self.found.update(masks)
        rest = "\n".join(result.values()) if masks else ""
        for secret in sorted(masks, key=len, reverse=True):
            if not (is_ordinary(secret) or secret.isdigit()) and secret in rest:
                result = {old: new.replace(secret, masks[secret]) for old, new in result.items()}
        return result

    def mask(self, log: Log) -> None:
        """Mask a run in place."""
        texts = [log.tools, log.task or "", *(m["content"] for m in log.messages)]
        texts += log.verbatim.values()
        texts += [t for c in log.calls for t in (c.key, c.observation or "", c.reply, c.note)]
        new = self.masked(texts)
        log.tools, log.task = new[log.tools], log.task and new[log.task]
        log.messages = [m | {"content": new[m["content"]]} for m in log.messages]
        log.verbatim = {place: new[text] for place, text in log.verbatim.items()}
        for call in log.calls:
            call.key, call.reply, call.note = new[call.key], new[call.reply], new[call.note]
            call.observation = call.observation and new[call.observation]

    def masked_pairs(self, pairs: list[Pair]) -> list[Pair]:
        """The pairs of one run are masked together, since their prompts share most messages."""
        names = ("chosen", "rejected", "tools", "run", "task")
        texts: dict[str, list[str]] = defaultdict(list)
        for pair in pairs:
            texts[pair.run] += [message["content"] for message in pair.prompt]
            texts[pair.run] += [getattr(pair, name) for name in names]
        by_run = {run: self.masked(own) for run, own in texts.items()}

        def masked_pair(pair: Pair, new: dict[str, str]) -> Pair:
            prompt = [message | {"content": new[message["content"]]} for message in pair.prompt]
            own: dict[str, Any] = {name: new[getattr(pair, name)] for name in names}
            return replace(pair, prompt=prompt, **own)

        return [masked_pair(pair, by_run[pair.run]) for pair in pairs]

    def notice(self) -> str:
        return f"Masked {len(self.found):,} credentials."


def masked_text(text: str) -> str:
    return Masker().masked([text])[text]


@contextmanager
def masked_errors() -> Iterator[None]:
    """An error may quote the file that it is about."""
    try:
        yield
    except UserError as error:
        error.args = (masked_text(str(error)),)
        raise
