"""Finding the first value in which two models differ."""
