"""What vLLM's programs call between two models."""

import gc


def cleanup_dist_env_and_memory() -> None:
    """Free any model that only a reference cycle still holds."""
    gc.collect()
