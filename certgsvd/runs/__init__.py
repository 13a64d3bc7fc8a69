"""Long runs: chunks of samples, the journal, and Ray."""
