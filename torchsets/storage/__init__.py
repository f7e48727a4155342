"""The predictor file, and the upgrade of older files."""
