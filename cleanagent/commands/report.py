"""`cleanagent report`: draw a run folder again, from its files alone."""

from pathlib import Path

import tyro

from common import plain_errors
from common.report import write_report


def report(run: Path, /) -> None:
    """Write a run's report.html, and print its results. The run need not be finished.

    Args:
        run: the folder of a run of any script
    """
    # Without report.json, the folder's page has captions that cannot be drawn again, so it stays.
    has_more = (run / "report.html").exists() and not (run / "report.json").exists()
    write_report(run, "report-redrawn.html" if has_more else "report.html")


@plain_errors()
def main(words: list[str]) -> None:
    tyro.cli(report, prog="cleanagent report", args=words)
