"""Random models, and every claim about them held against oracles that share no code with certgsvd."""
