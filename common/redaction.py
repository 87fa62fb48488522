"""Keeps the secrets in a run's settings out of the terminal, the run folder and W&B."""

import json
import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, quote_plus, unquote

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

MASK = "[redacted]"
SECRET_WORD = re.compile(
    r"(api|access|secret|private|license)?keys?|auth(orization)?|pwd|pass|sig(nature)?|cookies?"
    r"|.*(token|secret|passw(or)?d|passphrase|credential)s?"
)
ABOUT_A_SECRET = {"file", "path", "dir", "env", "name", "type", "column", "field", "url"}
OTHER_SENSE = re.compile(
    r"(^|_)((primary|foreign|sort|partition|answer|question|prompt|input|output)_keys?"
    r"|(eos|bos|pad|unk|sep|mask|stop|special)_tokens?)$"
)
USERINFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=([^&;\s]+)")  # in a URL's query, or a DSN
FLAG = re.compile(r"--?[\w-]+")
secrets: set[str] = set()  # every secret that `masked` has seen


def is_secret(name: str) -> bool:
    """Match api_key, HF_TOKEN and clientSecret, but not tokenizer, key_file or primary_key."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    named = any(map(SECRET_WORD.fullmatch, words)) and words[-1] not in ABOUT_A_SECRET
    return named and not OTHER_SENSE.search("_".join(words))


def hide(secret: str) -> str:
    """Record a secret, and its part after "user:" or "Bearer ", which a message may quote alone."""
    for form in {secret, re.split(r"[: ]", secret, maxsplit=1)[-1]} - {MASK}:
        secrets.update({form, unquote(form), quote(form), quote(form, safe=""), quote_plus(form)})
    return MASK


def masked(value: Any, name: str = "") -> Any:
    """Replace each secret in a JSON value with MASK, found by its name or its place in a URL."""
    if isinstance(value, dict):
        return {k: masked(v, name if is_secret(name) else k) for k, v in value.items()}
    if isinstance(value, list | tuple):
        # In the words of a command, a flag such as --token names the word after it.
        flags = [w if isinstance(w, str) and FLAG.fullmatch(w) else "" for w in ["", *value]]
        names = [flag if is_secret(flag) else name for flag in flags]
        return type(value)(map(masked, value, names))
    if type(value) is int and is_secret(name) and re.search("passw|secret|api.?key", name.lower()):
        return hide(str(value))  # Any other number is a count, such as max_tokens.
    if not (value and isinstance(value, str)):
        return value
    if is_secret(name):
        return hide(value)
    value = USERINFO.sub(lambda found: hide(found[0]), value)
    return ASSIGNMENT.sub(lambda m: f"{m[1]}={hide(m[2])}" if is_secret(m[1]) else m[0], value)


def masked_json(text: str) -> str:
    """Mask the secrets in JSON text. Mask invalid JSON entirely, since it cannot be checked."""
    try:
        given = json.loads(text)
        return text if masked(given) == given else json.dumps(masked(given))
    except (ValueError, RecursionError):
        return MASK


def public_settings(args: "DataclassInstance") -> dict[str, Any]:
    settings = asdict(args).items()
    return {k: masked_json(v) if k == "env_args" else masked(v) for k, v in settings}


def is_ordinary(secret: str) -> bool:
    """Whether it looks like a word or a number that a text may well use in another sense."""
    return len(secret) < (16 if secret.replace("_", "").isalpha() else 8)


def redact(text: str, everywhere: bool = True) -> str:
    """Replace the known secrets in a text with MASK.

    With `everywhere=False`, as for episodes, keep a secret that looks like an ordinary word.
    Otherwise the setting {"key": "question"} would remove that word from every task.
    """
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 4 and (everywhere or not is_ordinary(secret)):
            text = text.replace(secret, MASK)
    return text


def redact_values(value: Any) -> Any:
    """Redact every string in a JSON value, keeping secrets that look like ordinary words."""
    if not secrets:
        return value
    if isinstance(value, dict):
        return {key: redact_values(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(entry) for entry in value]
    return redact(value, everywhere=False) if isinstance(value, str) else value
