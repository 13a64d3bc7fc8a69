"""The certificate file: what it holds, and how it is written and read. `certgsvd.verifier` checks it."""
