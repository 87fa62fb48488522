"""`--track`: logging to Weights & Biases."""

import os
import sys
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from ..errors import UserError


def require() -> None:
    if not find_spec("wandb"):
        raise UserError("--track needs Weights & Biases: pip install wandb")


def start(name: str, settings: dict[str, Any]) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    project = os.environ.get("WANDB_PROJECT", "cleanagent-rl")
    with patch.object(sys, "argv", sys.argv[:1]):  # W&B uploads the command line, secrets and all
        import wandb

        return wandb.init(project=project, name=name, config=settings)
