"""The study's experiments. An arm is a command without its seed and output folder.

In a command, {first} is the run folder of the experiment's first arm, {start} is that arm's initial
model, and {data} is the study's --data. Arms of the same script share one cached warm start.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Experiment:
    seeds: int
    arms: dict[str, str]  # the method comes first
    numbers: tuple[str, ...] = ("success",)  # eval.json metrics; the first one is compared
    curve: str = "success"  # the metrics.jsonl metric to plot
    peaks: tuple[str, ...] = ()  # metrics.jsonl metrics whose maximum the table shows
    means: tuple[str, ...] = ()  # metrics.jsonl metrics whose mean over updates it shows
    by: str = ""  # an eval.json entry that breaks the metrics down by kind of task
    own_starts: bool = False  # Arms start from different models, so the table shows each start.


def variants(command: str, flags: dict[str, str]) -> dict[str, str]:
    return {arm: f"{command} {more}".strip() for arm, more in flags.items()}


COPE = {"CoPE": "", "GRPO": "--aux none"}
MIXED = "--reduction mixed"  # The stored runs with this flag used this loss reduction.
LONG_START = (  # a longer run than the laptop preset's on the built-in shop
    "--warm-start 120 --warm-lr 2e-4 --warm-skill 0.4 --updates 12 --minibatches 1 --lr 5e-5 "
    "--kl-coef 0.001"
)
UNFILTERED = "--no-invalid-filter"  # as in the paper. The tiny preset turns the filter on
COPE_TINY = {
    "CoPE": UNFILTERED,
    "GRPO": "--aux none",
    "K = 0": f"{UNFILTERED} --horizon 0",
    "K = 4": f"{UNFILTERED} --horizon 4",
    "no success filter": f"{UNFILTERED} --no-success-filter",
    "no group normalisation": f"{UNFILTERED} --no-group-norm",
    "invalid-action filter": "--invalid-filter",
    "format not taught": f"{UNFILTERED} --no-teach-forecast",
}
REDUCTIONS = {
    "paper": "--reduction paper",
    "mixed": MIXED,
    "token mean": "--reduction token_mean",
}
TRCA = {"TRCA": "", "GRPO": "--advantage grpo", "GiGPO": "--advantage gigpo"}
TRCA_ABLATIONS = {"lambda = 0": "--rubric-lambda 0", "lambda = 1": "--rubric-lambda 1"}
SAME_PAIRS = "--pairs {first}/pairs.jsonl"  # The same initial model would mine the same pairs.
DELOOP = {
    "DeLoop": "",
    "SFT": f"--loss sft --lr 2e-5 {SAME_PAIRS}",  # DPO's learning rate lowers dev success.
    "blocker": "--blocker --eval-only",
}
DELOOP_ABLATIONS = {
    "IPO": "--loss ipo --beta 1",  # targets 0.5 nats per token, about the margin that DPO reaches
    "KTO": f"--loss kto {SAME_PAIRS}",
    "truncated history": "--memory truncate --history-tokens 40",
    "full history": "--memory full",
}
LOOPS: dict[str, Any] = {
    "numbers": ("loop_rate", "success", "valid_action_rate", "duplicate_proposals"),
    "curve": "margin",
}

# GRPO gets as many episodes as Agent-Reflex's three stages use in total.
REFLEX, CLEAN_GRPO = "agent_reflex.py", "--stages orpo --noisy-share 0 --no-opd --noise-tasks 0"
AFTER_RESFT = (
    "--model {first}/resft_model --skills {first}/skills.json --stages orpo --noise-tasks 0"
)
AFTER_RSD = "--skills {first}/skills.json --noise-tasks 0"
FAULTS = ("noisy_success", "success")

SAME_START = "--start-from {first}"  # Such an arm also takes the first arm's evaluation of it.
WEBSHOP = "--env webshop --data {data}/webshop"
ALFWORLD = "--env alfworld --data {data}/alfworld"
SHOP_NUMBERS = ("success", "score", "valid_action_rate")

EXPERIMENTS = {
    "webshop": Experiment(
        3,
        {
            "CoPE": f"cope.py {WEBSHOP}",
            "TRCA": f"trca.py {WEBSHOP} {SAME_START}",
            "GRPO": f"cope.py {WEBSHOP} --aux none {SAME_START}",
        },
        numbers=SHOP_NUMBERS,
    ),
    "alfworld": Experiment(
        2,
        {
            "TRCA": f"trca.py {ALFWORLD}",
            "GRPO": f"trca.py {ALFWORLD} --advantage grpo {SAME_START}",
            "CoPE": f"cope.py {ALFWORLD} --max-turns 25 {SAME_START}",
        },
        numbers=("success", "valid_action_rate"),
        by="categories",
    ),
    "cope-tiny": Experiment(
        5,
        variants(f"cope.py --model tiny {MIXED}", COPE_TINY),
        peaks=("grad_norm", "aux_grad_ratio", "truncated_rate"),
    ),
    "trca-tiny": Experiment(5, variants("trca.py --model tiny", TRCA | TRCA_ABLATIONS)),
    "trca-questions": Experiment(
        5, variants("trca.py --model tiny --env searchqa --lr 1e-4", TRCA)
    ),
    "agent_reflex-tiny": Experiment(
        5,
        {
            "Agent-Reflex": f"{REFLEX} --model tiny",
            "GRPO": f"{REFLEX} --model tiny {CLEAN_GRPO} --updates 93 --lr 1e-4",
            "no OPD": f"{REFLEX} {AFTER_RESFT} --no-opd",
            "no gate": f"{REFLEX} {AFTER_RESFT} --no-gate",
            "no SR": f"{REFLEX} --model tiny {AFTER_RSD} --no-sr",
            "no KR": f"{REFLEX} --model tiny {AFTER_RSD} --no-kr",
            "no UR": f"{REFLEX} --model tiny {AFTER_RSD} --no-ur",
        },
        numbers=FAULTS,
        by="noise",
    ),
    "deloop-tiny": Experiment(2, {"DeLoop": "deloop.py --model tiny"}, **LOOPS),
    "cope-smol": Experiment(3, variants(f"cope.py {MIXED} {LONG_START}", COPE)),
    "trca-smol": Experiment(
        3,
        variants("trca.py", TRCA),
        means=("groups_without_success", "failed_steps_with_signal", "steps_with_advantage"),
    ),
    "deloop-smol": Experiment(3, variants("deloop.py", DELOOP), by="categories", **LOOPS),
    "deloop-ablations": Experiment(
        1, variants("deloop.py", DELOOP_ABLATIONS), own_starts=True, **LOOPS
    ),
    "roft-smol": Experiment(
        3,
        {"ROFT": "roft.py", "GRPO": f"cope.py {MIXED} --aux none --env swe --model {{start}}"},
        means=("prose_rate",),
    ),
    "agent_reflex-smol": Experiment(
        3,
        {
            "Agent-Reflex": REFLEX,
            "GRPO": f"{REFLEX} {CLEAN_GRPO} --updates 21 --lr 5e-5",
            "no OPD": f"{REFLEX} {AFTER_RESFT} --no-opd",
        },
        numbers=FAULTS,
        by="noise",
    ),
    "cope-reductions": Experiment(
        5,
        variants(f"cope.py --model tiny --eval-split dev {UNFILTERED}", REDUCTIONS),
    ),
    "cope-webshop": Experiment(
        2,
        variants("cope.py --data {data}/webshop --eval-split dev", COPE),
        numbers=("success", "score", "valid_action_rate"),
        means=("tied_groups",),
    ),
}
