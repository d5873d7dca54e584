"""The user's function as a pure computation, and its compiled derivatives."""
