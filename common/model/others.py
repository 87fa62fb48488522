"""Models besides the one in training: local ones, and those behind an OpenAI-compatible server."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from ..endpoint import api_key, check_url, hidden
from ..errors import UserError, summary
from ..ranks import gather, share
from .chat import Chat
from .loading import load_chat
from .policy import Policy
from .sampler import Sampler
from .torch_sampler import TorchSampler

Ask = Callable[[list[str]], list[str]]  # an answer to each question. Every rank must call it
MAX_ANSWER_TOKENS = 1024  # of a local model
RETRIES, SECONDS, AT_ONCE = 4, 300, 8  # for a server


def load_other(name: str, args: Any, any_call_form: bool = False) -> tuple[Sampler, Chat]:
    """A model to sample from, beside the policy. It never uses vLLM: a GPU has one engine."""
    chat = load_chat(name, any_call_form)
    policy = Policy(name, device=args.device, dtype=args.dtype, as_saved=True)
    return TorchSampler(policy, chat.stop_ids), chat


def ask_local(name: str, args: Any) -> Ask:
    """Greedy answers, and none to a question that does not fit --max-context."""
    chat = load_chat(name)
    sampler = cache(lambda: load_other(name, args)[0])  # loaded at the first question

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
    """The key comes from OPENAI_API_KEY, and is struck out of whatever the server sends back."""
    import openai  # slow to import

    check_url(url, "--analyser-url")
    client = openai.OpenAI(base_url=url, api_key=api_key(), max_retries=RETRIES, timeout=SECONDS)

    def answer(question: str) -> str:
        try:
            done = client.chat.completions.create(
                model=name, messages=[{"role": "user", "content": question}]
            )
            return hidden(done.choices[0].message.content or "")
        except openai.APIConnectionError:
            problem = "cannot be reached, or gave no answer in time"
        except openai.RateLimitError:
            problem = f"is rate-limiting (429), also after {RETRIES} retries"
        except openai.APIStatusError as error:
            problem = f"refused the request with {error.status_code}: {hidden(error.message):.300}"
        except (openai.OpenAIError, ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"sent something that is no chat completion ({hidden(summary(error))})"
        raise UserError(
            f"the analyser at {url} {problem}. Check --analyser-url, --analyser and OPENAI_API_KEY."
        )

    def ask(questions: list[str]) -> list[str]:
        with ThreadPoolExecutor(AT_ONCE) as threads:
            return gather(list(threads.map(answer, share(questions))))

    return ask
