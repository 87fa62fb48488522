"""`cleanagent check`: try an environment for mistakes, with no model."""

import tyro

from common import plain_errors
from common.envs.check import check


@plain_errors()
def main(words: list[str]) -> None:
    tyro.cli(check, prog="cleanagent check", args=words)
