"""What a classifier answers, and what it guarantees of its answers."""
