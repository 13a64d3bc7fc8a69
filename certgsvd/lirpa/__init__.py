"""Bound propagation: intervals and CROWN. `propagation` checks; `search` only proposes slopes."""
