"""From a model with final shardings to a folder: schedule, make local, cut, write."""
