"""What rules, scores, heads and selectors share: settings, fitted state, descriptions, fingerprints."""
