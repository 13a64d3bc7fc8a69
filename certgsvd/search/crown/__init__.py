"""Searches for slopes, and for the ranges that are worth refining."""
