"""Convert chat messages to token ids, without ever re-encoding a sampled token."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from datetime import date
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from .errors import UserError
from .records import Message, well_formed

REPLY = "\ue000"  # A private-use character that stands in for a reply.
SEAM = "\ue001"  # A private-use character that forces a token boundary.
EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY}]
PROBE = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}
KNOWN_CALL = re.compile(r'"name":\s*"probe"|<function=probe>')


def tool_list(tools: list[dict[str, Any]], any_call_form: bool) -> str:
    """Describe the tools in text, for a model whose chat template does not support tools.

    With `any_call_form`, return a short list that asks for a call as a line of words. Other
    environments have their own call format, so their schemas are shown unchanged.
    """
    functions = [tool.get("function", tool) for tool in tools]
    if not any_call_form:
        return "\n".join(["\n\nTools:", *(json.dumps(f, ensure_ascii=False) for f in functions)])
    lines = [" Reply with one call, or with none when done. Calls:"]
    for function in functions:
        words = [function["name"], *function.get("parameters", {}).get("properties", {})]
        lines.append(f"{' '.join(words)}: {function.get('description', '')}")
    return "\n".join(lines)


def calling(name: str, arguments: dict[str, Any], words: str = "") -> Message:
    call = {
        "type": "function",
        "id": "call00001",
        "function": {"name": name, "arguments": arguments},
    }
    return {"role": "assistant", "content": words, "tool_calls": [call]}


class Chat:
    """A model's tokenizer and chat template. `stop_ids` are stop tokens besides its end of turn."""

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Iterable[int] = (),
        any_call_form: bool = False,
        thinking: bool = False,  # the template's `enable_thinking`
    ) -> None:
        self.tokenizer, self.any_call_form, self.thinking = tokenizer, any_call_form, thinking
        special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        self.special = re.compile("|".join(map(re.escape, special.values())) or "(?!)")
        self.omits_words, self.headers = False, ("", "")  # until `template` has been tried
        system, tool = ({"role": role, "content": "probe"} for role in ("system", "tool"))
        # If the template rejects or silently drops a role, send its messages as the user.
        self.as_user = {
            role
            for role, chat in [("system", [system, *EXCHANGE]), ("tool", [*EXCHANGE, tool])]
            if not self.shows(chat)
        }
        self.takes_tools = self.shows(EXCHANGE[:1], [{"type": "function", "function": PROBE}])
        try:  # If we cannot parse the template's call format, describe the tools in text instead.
            self.takes_tools &= bool(KNOWN_CALL.search(self.write_call("probe", {})))
        except (TemplateError, TypeError):
            self.takes_tools = False
        self.find_reply_ends(special, set(stop_ids))
        self.omits_words = self.puts_words_after_results()

    def puts_words_after_results(self) -> bool:
        """Gemma 4 shows a call's words after its result, and so ends a turn that must go on."""
        result = {"role": "tool", "tool_call_id": "call00001", "name": "probe", "content": SEAM}
        try:
            text = self.template([EXCHANGE[0], calling("probe", {}, REPLY), result])
        except (TemplateError, TypeError):
            return False
        return REPLY in text.partition(SEAM)[2]

    def find_reply_ends(self, special: dict[int, str], stops: set[int]) -> None:
        """Find the tokens that end a reply. Templates end a reply in one of three ways.

        Most have a closing token. GLM's has only the next speaker's marker. In gpt-oss's, the
        closing token ends each channel of a reply, so it must not stop the sampler.
        """
        after = self.after_reply([EXCHANGE[0]])
        ends = [i for i, token in enumerate(after) if token in special]
        if not ends:
            raise UserError("--model: its chat template ends a reply with no special token")
        self.closing = self.end_of_turn = after[: ends[0] + 1]
        cue, eos = self.template(EXCHANGE[:1]), self.tokenizer.eos_token_id
        before, _, last = self.template(EXCHANGE, cue=False).partition(REPLY)
        header = before.removeprefix(cue) if before.startswith(cue) else ""
        self.channel = header if self.special.search(header) else ""
        # Some prompts end inside a thought. A reply that we write must then close it first.
        self.opens_thought = cue.rstrip().endswith("<think>")
        self.empty_thought = "\n</think>\n\n" * self.opens_thought
        if "</think>" in header and (self.thinking or self.opens_thought):
            self.channel, self.empty_thought = "", header
        if self.opens_thought and not header and before.rstrip().endswith("</think>"):
            self.headers = before, cue + self.empty_thought
        if self.channel and self.closing[-1] not in stops and eos is not None:
            self.end_of_turn = [eos]
        self.stop_ids = frozenset({self.end_of_turn[-1], *stops})
        # Only the template's own stop tokens, such as one after a tool call, stay in the history.
        source = str(self.tokenizer.chat_template) if self.special.search(last) else ""
        own = {i for i in stops - {eos} if i in special and special[i] in source}
        self.closers = {self.closing[-1], *own}

    def prompt(self, ids: list[int], messages: list[Message]) -> list[int]:
        """Append `messages` and the generation prompt to `ids`, which are empty or end in a reply.

        Re-rendering the whole history would be wrong: templates rewrite earlier turns, and decoded
        text may not encode to the sampled tokens. Only the final stop token may be replaced, by the
        one that the template puts before these messages.
        """
        if not ids:
            return self.opening(messages)
        bridge, size = self.after_reply(self.normalize(messages)), len(self.closing)
        if ids[-1] in self.closers and bridge[:size] == self.closing:
            return ids + bridge[size:]
        return (ids[:-1] if ids[-1] in self.stop_ids else ids) + bridge

    def opening(self, messages: list[Message]) -> list[int]:
        """Encode the first prompt. The first message may have "tools", a list of JSON schemas."""
        first = dict(messages[0])
        tools = first.pop("tools", None)
        if tools and not self.takes_tools:
            first["content"], tools = first["content"] + tool_list(tools, self.any_call_form), None
        tools = json.loads(self.escape_special(json.dumps(tools))) or None
        return self.encode(self.template(self.normalize([first, *messages[1:]]), tools))

    def write_call(self, name: str, arguments: dict[str, Any]) -> str:
        """Return a reply that makes one tool call, in the format of the model's own template."""
        text = self.template([EXCHANGE[0], calling(name, arguments)])
        before, _, after = self.template(EXCHANGE).partition(REPLY)
        return text.removeprefix(commonprefix([text, before])).removesuffix(after)

    def encode_chat(self, messages: list[Message], tools: str = "[]") -> list[int]:
        """Encode a recorded chat as a prompt, turn by turn, as a rollout would."""
        ids: list[int] = []
        cuts = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        for last, cut in pairwise([-1, *cuts, len(messages)]):
            if last < 0:  # no template renders an empty chat
                first, *rest = messages[:cut] or [{"role": "user", "content": ""}]
                ids = self.opening([first | {"tools": json.loads(tools)}, *rest])
            else:
                reply = self.encode_reply(messages[last]["content"])
                ids = self.prompt(ids + reply, messages[last + 1 : cut])
        return ids

    def encode_reply(self, text: str) -> list[int]:
        """Encode a finished reply, including its end of turn."""
        if self.channel:  # A logged reply may already contain its channels.
            text = text.rpartition(self.channel)[2]
        header = self.channel + self.empty_thought * ("</think>" not in text)
        text = text.removeprefix("<think>\n") if self.opens_thought else text
        return self.encode(header + self.escape_special(text)) + self.end_of_turn

    def decode(self, ids: list[int]) -> str:
        """Decode `ids`, without a final stop token."""
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def reply_text(self, ids: list[int]) -> str:
        """Decode a reply. One that was cut off in a thought is marked, so it holds no action."""
        text = self.decode(ids)
        is_cut = self.opens_thought and ids[-1] not in self.stop_ids and "</think>" not in text
        return "<think>" * is_cut + text

    def token_span(self, ids: list[int], span: tuple[int, int]) -> tuple[int, int]:
        """Return the range of tokens that covers the character range `span` of `decode(ids)`."""
        text, counts = self.decode(ids), range(len(ids) + 1)

        def characters(count: int) -> int:  # a prefix may end inside a character
            prefix = self.decode(ids[:count])
            return len(prefix if text.startswith(prefix) else prefix.rstrip("\ufffd"))

        start, stop = span
        first = bisect_right(counts, start, key=characters) - 1
        while not text.startswith(self.decode(ids[:first])):
            first -= 1
        return first, bisect_left(counts, stop, key=characters)

    def split_observation(
        self, history: list[int], messages: list[Message]
    ) -> tuple[list[int], list[int]]:
        """Return the tokens before the last message's text, and the tokens of that text, if any."""
        prompt, text = self.prompt(history, messages), messages[-1]["content"].strip()
        history, added = prompt[: len(history)], prompt[len(history) :]
        if not text or (at := self.decode(added).find(text)) < 0:
            return prompt, []
        start, stop = self.token_span(added, (at, at + len(text)))
        return history + added[:start], added[start:stop]

    def after_reply(self, messages: list[Message]) -> list[int]:
        return self.encode(self.template([*EXCHANGE, *messages]).partition(REPLY)[2])

    def template(self, messages: list[Message], tools: Any = None, cue: bool = True) -> str:
        # Gemma 4's turn goes on after a result. Its cue opens a thought, which a logged call lacks.
        in_turn = self.omits_words and messages[-1]["role"] == "tool"
        if self.omits_words:
            messages = [m | {"content": ""} if m.get("tool_calls") else m for m in messages]
        text = self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            tokenize=False,
            add_generation_prompt=cue and not in_turn,
            enable_thinking=self.thinking,
            strftime_now=date(2026, 1, 1).strftime,  # Llama's prompts include today's date.
        )
        # Nemotron 3 shows an empty thought in a form that cannot follow its generation prompt.
        shown, sampled = self.headers
        return sampled + text.removeprefix(shown) if not cue and text.startswith(shown) else text

    def shows(self, messages: list[Message], tools: Any = None) -> bool:
        try:
            return "probe" in self.template(messages, tools)
        except TemplateError:
            return False

    def normalize(self, messages: list[Message], keep: str = "") -> list[Message]:
        """Merge consecutive user messages, which many templates reject. The role `keep` stays."""
        merged: list[Message] = []
        for message in messages:
            role, content = message["role"], self.escape_special(message["content"])
            if role in self.as_user and role != keep:
                role = "user"
            if role == "user" and merged and merged[-1]["role"] == "user":
                content = f"{merged.pop()['content']}\n\n{content}"
            merged.append(message | {"role": role, "content": content})
        return merged

    def escape_special(self, text: str) -> str:
        """Keep text that spells a special token as text, so an observation cannot fake a turn."""
        return self.special.sub(lambda found: found[0][0] + SEAM + found[0][1:], text)

    def encode(self, text: str) -> list[int]:
        pieces = well_formed(text).split(SEAM)
        return [i for p in pieces for i in self.tokenizer.encode(p, add_special_tokens=False)]
