"""Searches for steep pairs of inputs."""
