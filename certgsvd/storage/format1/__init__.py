"""Converts certificates of format 1, which release 0.2.0 and earlier wrote. Nothing here is trusted.

Format 1 named heuristics where format 2 stores their decisions. So an old file is a claim with hints:
`opened` gives the claim with no model at hand, and `evidence.conversions` the evidence
for the core to check.
"""

from certgsvd.storage.format1.document import Unconverted, opened

__all__ = ["Unconverted", "opened"]
