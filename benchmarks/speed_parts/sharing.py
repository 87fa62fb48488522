"""What a step costs while another program keeps one core busy."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import cope

from .measure import Contender, Figures, Work, alternate
from .our_step import our_step


def beside_a_busy_process(args: cope.Args) -> Work:
    step = our_step(args, [])

    def work() -> Figures | None:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return step()
            finally:
                busy.kill()

    return work


def sharing(args: cope.Args, rounds: int) -> dict[str, Figures]:
    args = replace(args, tasks_per_update=1, max_turns=2)
    our_step(args, [])()  # compiles
    contenders: dict[str, Contender] = {
        "alone": partial(our_step, args, []),
        "shared": partial(beside_a_busy_process, args),
    }
    return alternate(contenders, rounds, args.device)
