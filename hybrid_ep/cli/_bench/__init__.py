"""`hybrid-ep bench`. Code that runs inside ranks measures single cases with `_runner.Bench`."""

from hybrid_ep.cli._bench._command import bench

__all__ = ["bench"]
