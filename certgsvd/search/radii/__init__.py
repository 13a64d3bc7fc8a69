"""Searches for the route and the radius of each sample."""
