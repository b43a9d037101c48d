"""Programs that run in a process of their own, since they use llama.cpp's code, which may crash."""
