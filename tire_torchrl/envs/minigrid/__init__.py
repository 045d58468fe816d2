"""MiniGrid as batched tensor code, equal to Farama's env step for step."""
