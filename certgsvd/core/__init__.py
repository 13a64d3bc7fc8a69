"""All that a verified claim rests on, and nothing else. It imports no other part of certgsvd."""
