"""Splits a domain until the bounds on the Jacobian meet their witnesses."""
