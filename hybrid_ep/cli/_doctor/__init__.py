"""`hybrid-ep doctor`."""

from hybrid_ep.cli._doctor._command import doctor

__all__ = ["doctor"]
