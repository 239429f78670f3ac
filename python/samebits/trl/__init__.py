"""TRL's trainers, with rollouts and log-probabilities that have the same bits."""

from samebits.trl import versions  # noqa: F401  # First, since it refuses an untested release.

# isort: split
from samebits.trl.grpo import GRPOTrainer

__all__ = ["GRPOTrainer"]
