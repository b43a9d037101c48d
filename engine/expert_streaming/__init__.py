"""Running a mixture of experts that is larger than memory, by reading experts as steps need them."""
