"""Helpers on the IR: reading nodes and values, building and editing graphs, shapes, views."""
