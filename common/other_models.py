"""Models besides the one in training: local ones, and those behind an OpenAI-compatible server."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from tqdm import tqdm

from .agent import Agent
from .endpoint import Endpoint
from .errors import UserError
from .model.loading import load_chat
from .model.policy import Policy
from .model.ranks import gather, share
from .model.torch_sampler import TorchSampler
from .typed import read_answer

Ask = Callable[[list[str]], list[str]]  # an answer to each question. Every rank must call it
MAX_ANSWER_TOKENS = 1024  # of a local model
AT_ONCE = 8  # requests to a server


def load_other(name: str, args: Any, any_call_form: bool = False) -> Agent:
    """Load a second model to sample from. It never uses vLLM: a GPU has only one engine."""
    chat = load_chat(name, any_call_form, args.thinking)
    policy = Policy(name, device=args.device, dtype=args.dtype, as_saved=True)
    return Agent(policy, chat, TorchSampler(policy, chat.stop_ids))


def ask_local(name: str, args: Any) -> Ask:
    """Greedy answers, and none to a question that does not fit --max-context."""
    chat = load_chat(name)
    sampler = cache(lambda: load_other(name, args).sampler)  # loaded at the first question

    def ask(questions: list[str]) -> list[str]:
        prompts = [chat.prompt([], [{"role": "user", "content": q}]) for q in share(questions)]
        fit = [i for i, p in enumerate(prompts) if len(p) + MAX_ANSWER_TOKENS <= args.max_context]
        replies = sampler().sample(
            [prompts[i] for i in fit], seeds=fit, temperature=0, max_tokens=MAX_ANSWER_TOKENS
        )
        sampler().release()
        texts = {i: chat.decode(reply.ids) for i, reply in zip(fit, replies, strict=True)}
        return gather([texts.get(i, "") for i in range(len(prompts))])

    return ask


def ask_server(name: str, url: str) -> Ask:
    endpoint = Endpoint(name, url, "the analyser", ("--analyser-url", "--analyser"))

    def answer(question: str) -> str:
        reply = endpoint.complete([{"role": "user", "content": question}])
        # An answer that cannot be read is quoted in the error, so the cause goes in front.
        return (
            "[cut at the length limit] " * (reply["finish_reason"] == "length") + reply["content"]
        )

    def ask(questions: list[str]) -> list[str]:
        with ThreadPoolExecutor(AT_ONCE) as threads:
            return gather(list(threads.map(answer, share(questions))))

    return ask


def asker(args: Any) -> Ask:
    if args.analyser_url:
        return ask_server(args.analyser, args.analyser_url)
    return ask_local(args.analyser, args)


def json_answers(
    ask: Ask, name: str, once: Callable[..., Any], kind: Any, questions: list[str]
) -> list[Any]:
    """Return each answer as a `kind`, or None. `once` stores them, so a resume asks none twice."""

    def batch(some: list[str]) -> list[Any]:
        texts = ask(some)
        answers = [read_answer(kind, text) for text in texts]
        if answers.count(None) > len(some) / 2:
            raise UserError(
                f"the analyser {name} did not give the JSON that was asked for, in "
                f"{answers.count(None)} of {len(some)} answers. One was "
                f"{texts[answers.index(None)]!r:.200}. Try a stronger --analyser, or rules."
            )
        return answers

    # The batches have equal sizes, so that the test above never rests on a few answers.
    found, parts = [], math.ceil(len(questions) / 32)
    for i in tqdm(range(parts), "analyser", leave=False):
        some = questions[i * len(questions) // parts : (i + 1) * len(questions) // parts]
        found += once(list[kind | None], partial(batch, some), "answers", name, some)
    return found
