"""Lipschitz bounds by block rules, and slopes by witnesses."""
