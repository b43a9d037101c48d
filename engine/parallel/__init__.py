"""Tensor parallelism: the first rank schedules and samples, and the others replay its steps on their shares."""
