"""The parts of `hybrid_ep.extension.paddle`. Internal: none of this is public interface."""
