"""Where in a reply did training change the model's predictions? After ROFT's Figure 8a.

python benchmarks/role_kl.py runs/NAME
"""

import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import tyro

from benchmarks.recorded import Recorded
from common import Chat, plain_errors


def roles(text: str, ids: list[int], action: Any, chat: Chat) -> list[str]:
    """Of each token. A call's first word is its tool, and all that is outside the call is text."""
    found = ["text"] * (len(ids) - len(chat.end_of_turn)) + ["end of turn"] * len(chat.end_of_turn)
    if action:
        start, stop = action["span"] if isinstance(action, dict) else action.span
        word = re.search(r"\w+", text[start:stop])
        for role, end in (("arguments", stop), ("tool", start + word.end() if word else start)):
            first, last = chat.token_span(ids, (start, end))
            found[first:last] = [role] * (last - first)
    return found


@plain_errors()
def main(run: Path, /, episodes: int = 200, device: str = "auto") -> dict[str, float]:
    """KL(before || after) over the whole vocabulary, by role: Eq. 5. Each task counts the same.

    Args:
        run: a finished run's folder
        episodes: how many of its held-out episodes from before training are scored
        device: cuda if there is one, else cpu
    """
    recorded, by_role = Recorded(run, episodes, device), defaultdict(list)
    for _, replies in recorded.scored():
        own = defaultdict(list)
        for r in replies:
            kl = (r.before.exp() * (r.before - r.after)).sum(dim=-1).tolist()
            kinds = roles(r.text, r.ids, recorded.env.parse(r.text), recorded.chat)
            for role, value in zip(kinds, kl, strict=True):
                own[role].append(value)
        for role, values in own.items():
            by_role[role].append(fmean(values))
    for role, means in sorted(by_role.items()):
        print(f"{role}: {fmean(means):.2e} nats, in {len(means)} episodes")
    return {role: fmean(means) for role, means in by_role.items()}


if __name__ == "__main__":
    tyro.cli(main)
