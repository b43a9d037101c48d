"""Running a model: loading, cache memory, scheduling, sampling, and text in and out."""
