"""The study's experiments. An arm is a command without its seed and output folder.

In a command, {first} and {setup} are the run folders of the experiment's first arm and of its
setup, {data} is the study's --data, and {parts} is this folder. Arms of the same script share one
cached warm start.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Experiment:
    seeds: int
    arms: dict[str, str]  # the method comes first
    numbers: tuple[str, ...] = ("success",)  # eval.json metrics; the first one is compared
    curve: str = "success"  # the metrics.jsonl metric to plot
    setup: str = ""  # a command that runs first, only to make a start for another script
    grid: tuple[str, ...] = ()  # flags that every trained arm tries on dev tasks: see tuning.py
    tuning_seeds: tuple[int, ...] = (100, 101)  # No test run has one of these.
    on_dev: str = "--eval-split dev"  # further flags of those tries
    tuned_by: str = ""  # the metric that the best try has most of; by default the compared one


def words_of(command: str, places: dict[str, str]) -> list[str]:
    """Split a command as a shell does, and fill in its folders."""
    places = places | {"parts": str(Path(__file__).parent)}
    return [re.sub(r"\{(\w+)\}", lambda name: places[name[1]], w) for w in shlex.split(command)]


def variants(command: str, flags: dict[str, str]) -> dict[str, str]:
    return {arm: f"{command} {more}".strip() for arm, more in flags.items()}


SAME_START = "--start-from {first}"  # Such an arm also takes the first arm's evaluation of it.
WEBSHOP = "--env webshop --data {data}/webshop"
ALFWORLD = "--env alfworld --data {data}/alfworld"
REDUCTIONS = {
    "paper": "--reduction paper",
    "mixed": "--reduction mixed",
    "token mean": "--reduction token_mean",
}
SAME_PAIRS = "--pairs {first}/pairs.jsonl"  # The same initial model would mine the same pairs.
DELOOP = {
    "DeLoop": "",
    "SFT": f"--loss sft --lr 2e-5 {SAME_PAIRS}",  # DPO's learning rate lowers dev success.
    "blocker": "--blocker --eval-only",
}
LOOPS: dict[str, Any] = {
    "numbers": ("loop_rate", "success"),
    "curve": "margin",
}

MEMORY = (
    "agent_reflex.py --preset zero --env {parts}/memory_server.py:Memory --data {data}/mcp "
    "--fault-rate 0.5 --max-turns 4 --max-reply-tokens 64 --eval-tasks 60 --noise-tasks 21 "
    "--dev-tasks 0"
)
# Agent-Reflex plays about 12 batches: 3 of attempts, 6 of branches and retries, and 3 of RL.
GIVEN_CARD = f"{SAME_START} --batches 3 --updates 3 --skills {{parts}}/cards"
RECOVERY = {
    "Agent-Reflex": "--batches 3 --updates 3",
    "another card": f"{GIVEN_CARD}/desk.json",
    "no card": f"{GIVEN_CARD}/none.json --no-opd",
    "SFT": f"{SAME_START} --stages resft orpo --batches 12 --no-sr --no-kr --no-ur --updates 0 "
    "--no-opd",
    # Three quarters of Agent-Reflex's episodes have faults too.
    "GRPO": f"{SAME_START} --stages orpo --updates 12 --noisy-share 0.75 --no-opd",
}

STEP_CREDIT = {
    "TRCA": "",
    "TRCA, step scale": "--step-scale 5",
    "GiGPO": "--advantage gigpo",
    "GRPO": "--advantage grpo",
    "GRPO, graded": "--advantage grpo --graded",
}
STARTS = {"rare": 0.15, "some": 0.3, "common": 0.55}  # the demonstrator's skill, by its successes

EXPERIMENTS = {
    "agent_reflex-mcp": Experiment(
        3,
        variants(MEMORY, RECOVERY),
        numbers=("noisy_success", "unseen_fault", "unseen_noise", "success"),
        curve="noisy_success",
        grid=(
            "--lr 5e-5 --resft-lr 5e-4",
            "--lr 1e-4 --resft-lr 1e-3",
            "--lr 2e-4 --resft-lr 2e-4",
        ),
        tuning_seeds=(100,),
        on_dev="--eval-split dev --eval-tasks 36 --noise-tasks 0",
    ),
    **{
        f"trca-{name}": Experiment(
            10,
            variants(f"trca.py --env webshop --model tiny --warm-skill {skill}", STEP_CREDIT),
            grid=("--lr 1e-4", "--lr 3e-4", "--lr 1e-3"),
        )
        for name, skill in STARTS.items()
    },
    "webshop": Experiment(
        3,
        {
            "CoPE": f"cope.py {WEBSHOP}",
            "TRCA": f"trca.py {WEBSHOP} {SAME_START}",
            "GRPO": f"cope.py {WEBSHOP} --aux none {SAME_START}",
        },
        numbers=("success", "score"),
    ),
    "webshop-long": Experiment(
        1, {"CoPE": f"cope.py {WEBSHOP} --updates 70"}, numbers=("success", "score")
    ),
    "alfworld-methods": Experiment(
        2,
        {  # CoPE's start is the shared one, so that its forecasts are lists, as in the paper.
            "CoPE": f"cope.py {ALFWORLD} --max-turns 25",
            "GRPO": f"cope.py {ALFWORLD} --max-turns 25 --aux none {SAME_START}",
        },
    ),
    "deloop-alfworld": Experiment(
        1,
        variants(
            f"deloop.py {ALFWORLD} --memory full --mine-pairs 300 --episodes-at-once 70",
            {"DeLoop": "--start-from {setup}", "SFT": f"{DELOOP['SFT']} {SAME_START}"},
        ),
        setup=f"trca.py {ALFWORLD} --eval-only --eval-split dev --eval-tasks 2",
        **LOOPS,
    ),
    "deloop-smol": Experiment(3, variants("deloop.py", DELOOP), **LOOPS),
    "roft-smol": Experiment(
        3, {"ROFT": "roft.py", "GRPO": f"cope.py --aux none --env swe {SAME_START}"}
    ),
    "cope-reductions": Experiment(
        5, variants("cope.py --model tiny --eval-split dev --no-invalid-filter", REDUCTIONS)
    ),
}
