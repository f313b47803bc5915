"""The ops. Each checks its arguments, plans its launches for a target, and runs them."""
