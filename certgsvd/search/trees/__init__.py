"""The search for proof trees: branch and bound."""
