"""The check of each kind of claim that proof trees prove."""
