"""Saving the state of live objects, and putting it back."""
