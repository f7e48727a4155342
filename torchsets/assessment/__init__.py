"""What judges a classifier: its summary, evaluation, verdict, drift, monitor and plan."""
