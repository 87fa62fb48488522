"""What to tell a user whose episodes fail, from the numbers of a batch or an evaluation."""

from collections.abc import Iterator, Mapping
from typing import Any

MANY = 0.2  # a share of episodes or replies


def limits(metrics: Mapping[str, Any]) -> Iterator[str]:
    if (metrics.get("context_limit_rate") or 0) > MANY:
        yield (
            "Over a fifth of the episodes ended at --max-context (context_limit_rate). Raise it, "
            "or shorten the observations."
        )
    if (metrics.get("truncated_rate") or 0) > MANY:
        yield "Over a fifth of the replies were cut (truncated_rate). Raise --max-reply-tokens."


def remedy(metrics: Mapping[str, Any]) -> str:
    """For episodes that all fail. A better start is no help if a limit or a crash ends them."""
    if advice := " ".join(limits(metrics)):
        return advice
    if metrics.get("errors", 0) > MANY * metrics.get("n", 0):
        return "Over a fifth of them crashed the environment: episodes.jsonl has each error."
    start = "a longer --warm-start, a higher --warm-skill, a stronger --model or easier tasks."
    if metrics.get("turn_limit_rate", 0) > 0.9 and metrics["valid_action_rate"] > 0.8:
        return f"Nearly all ended at --max-turns. Raise it if the tasks need more, or try {start}"
    return f"Try {start}"
