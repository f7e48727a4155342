"""Label a pool on a budget: a person labels some rows, and the model as many more as a promise allows."""
