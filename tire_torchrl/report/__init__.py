"""Compare runs, and plot them."""
