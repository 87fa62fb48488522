"""Does a model use a skill card? Success under faults with its own card, none, and another's.

python benchmarks/card_effect.py --start-from runs/NAME --skills runs/NAME/skills.json

It takes agent_reflex.py's flags, and trains nothing. All three conditions play the same held-out
tasks with the same seeds.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parent.parent))

from agent_reflex import PRESETS, Args, Cards, play_tasks, read_skills, succeeded
from benchmarks import probing
from common import Environments, Episode, UserError, plain_errors, stable_seed
from common.run import parse_args


def swapped(cards: Cards) -> Cards:
    """Give each service the next one's card."""
    names = sorted(cards)
    return {name: cards[other] for name, other in zip(names, names[1:] + names[:1], strict=True)}


@plain_errors()
def main(argv: Sequence[str] | None = None) -> dict[str, list[int]]:
    args = parse_args(Args, PRESETS, argv)
    probing.check_out(args)
    if not args.skills or args.eval_tasks < 2:
        raise UserError("give --skills RUN/skills.json, and at least two --eval-tasks")
    with Environments.from_args(args) as envs:
        found = read_skills(Path(args.skills).expanduser(), envs.services or ["default"]).cards
        cards = {card.environment: card for card in found}
        if len(cards) < 2 or cards.keys() != set(envs.services):
            raise UserError(f"{args.skills} needs a card for each of two or more services")
        agent = probing.starting_agent(args, envs)
        tasks = envs.tasks(args.eval_split)[: args.eval_tasks]
        planned = [Episode(task=t, seed=stable_seed(args.seed, "evaluation", t)) for t in tasks]
        wins = {}
        for name, shown in {"none": {}, "own": cards, "other": swapped(cards)}.items():
            played = play_tasks(agent, envs, args, planned, "noisy", shown)
            wins[name] = [100 * succeeded(episode) for episode in played]
            print(f"Card: {name}. Success under faults: {fmean(wins[name]):.1f}% of {len(tasks)}")
    for name in ("none", "other"):
        print(f"own - {name}: {probing.difference(wins['own'], wins[name])} points")
    probing.save(args, {"success": wins})
    return wins


if __name__ == "__main__":
    main()
