"""Shardy's `sdy` annotations, to ours and back."""
