"""One exploration bonus per file."""
