"""The report's curves, each with a caption: what it is, and what a healthy one looks like."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from math import isclose
from typing import Any

# By name or pattern, in the order of the report. A method's own come before those of patterns.
CAPTIONS = {
    "success": "The share of the batch's episodes that succeeded. It should rise, but each batch "
    "has other tasks, so judge the trend.",
    "score": "The mean return of the batch. It should rise, and often does so before success.",
    "loss": "The sum of all terms. With a policy gradient it wanders around 0 and need not fall, "
    "because advantages are relative to each batch.",
    "policy_loss": "The clipped policy term. Its value says little about progress. Only a sudden "
    "jump is a warning.",
    "kl": "The distance from the starting policy, per token. It should start at 0 and grow "
    "slowly. If it soars while success falls, --lr is too high.",
    "entropy": "How uncertain the model is about each trained token. It should fall slowly. At 0 "
    "the model has stopped exploring.",
    "grad_norm": "The gradient's norm before clipping. It varies between batches, but should "
    "not keep growing. It is 0 when a batch had no signal.",
    "tied_groups": "The share of groups whose episodes all had the same outcome. Lower gives more "
    "signal. It is high at first, and again once the tasks are solved.",
    "groups_without_success": "The share of groups in which every episode failed. It should fall. "
    "If it stays at 1, the start is too weak for GRPO.",
    "valid_action_rate": "The share of replies that the environment accepted. It should stay high "
    "or rise. A fall is the first sign of a collapse.",
    "steps": "Turns per episode. It should settle near what the task needs. A climb to "
    "--max-turns means that the agent stalls.",
    "reply_tokens": "Tokens written per episode. It should follow the number of turns.",
    "truncated_rate": "The share of replies cut at --max-reply-tokens. It should stay near 0.",
    "context_limit_rate": "The share of episodes ended by --max-context. It should stay near 0.",
    "turn_limit_rate": "The share of episodes ended by --max-turns. It should fall or stay low.",
    "errors": "Episodes in which the environment crashed or hung. It should be 0.",
    "logprob_gap": "How far the sampler's log-probs are from the trainer's. It should be flat and "
    "tiny, since it is only rounding. Growth means that the sampler has stale weights.",
    "policy_tokens": "Sampled tokens that were trained, per step. It falls as more groups tie.",
    "optimizer_steps": "Steps taken in the update. It should rarely be 0, which means no signal.",
    "*_seconds": "The time of this phase. It should be steady, after a first update that compiles.",
}
UNKNOWN = "A number that the script logs."


def curves(metrics: list[dict[str, Any]], own: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Yield each logged number, with its points scaled to 0..100 and the top at 0, as in SVG."""
    first = dict.fromkeys(["success", "score", "loss"], "")
    captions = first | {**own} | {name: own.get(name, text) for name, text in CAPTIONS.items()}
    logged = dict.fromkeys(k for row in metrics for k, v in row.items() if v is not None)
    logged.pop("update", None)
    for pattern, caption in [*captions.items(), ("*", UNKNOWN)]:
        for name in [name for name in logged if fnmatchcase(name, pattern)]:
            del logged[name]
            values = {row["update"]: row[name] for row in metrics if row.get(name) is not None}
            low, high, last = min(values.values()), max(values.values()), metrics[-1]["update"]
            low = high if isclose(low, high, rel_tol=1e-5) else low  # rounding is no curve
            points = [
                (
                    100 * (update - 1) / (last - 1) if last > 1 else 50,
                    100 * (high - value) / (high - low) if high > low else 50,
                )
                for update, value in values.items()
            ]
            yield {"name": name, "caption": caption, "low": low, "high": high, "points": points}
