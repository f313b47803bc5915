"""The ops that take tokens to their experts and back."""
