"""One offline HTML page about a model or a partition."""
