"""Optional parts. Each is imported by its own name, and only then needs its framework."""
