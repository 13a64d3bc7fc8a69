"""The certificate format."""
