"""Certificates on disk, in every released format."""
