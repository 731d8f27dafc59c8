"""Choosing a mesh and annotations. What comes out is only ever a plan."""
