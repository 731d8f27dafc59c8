"""The built-in rewrite rules, one topic a file."""
