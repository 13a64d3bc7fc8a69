"""Proofs by branch and bound: what they claim, and their check."""
