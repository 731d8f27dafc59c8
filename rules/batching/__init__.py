"""Running a model that takes one example on many at once."""
