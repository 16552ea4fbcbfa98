"""`hybrid-ep tune`."""

from hybrid_ep.cli._tune._command import tune

__all__ = ["tune"]
