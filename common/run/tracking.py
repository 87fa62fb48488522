"""`--track`: logging to Weights & Biases."""

import os
import sys
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from ..errors import UserError, summary


def start(name: str, settings: dict[str, Any], state: dict[str, Any]) -> Any:
    """Open the W&B run whose id is in the run's `state`, or a new one, whose id goes there."""
    if not find_spec("wandb"):
        raise UserError("--track needs Weights & Biases: pip install wandb")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    project = os.environ.get("WANDB_PROJECT", "cleanagent-rl")
    again = {"id": state["wandb_id"], "resume": "allow"} if "wandb_id" in state else {}
    with patch.object(sys, "argv", sys.argv[:1]):  # W&B uploads the command line, secrets and all
        import wandb

        try:
            tracker = wandb.init(
                project=project, name=name, config=settings, allow_val_change=True, **again
            )
        except wandb.Error as error:
            raise UserError(
                f"--track: Weights & Biases did not start ({summary(error)}). Run `wandb login`, "
                "or set WANDB_API_KEY, or log to local files with WANDB_MODE=offline."
            ) from error
    state["wandb_id"] = tracker.id
    # W&B's own step only rises, so it would drop the updates that a resume repeats.
    tracker.define_metric("*", step_metric="update")
    return tracker
