"""What a chat template writes and accepts, which is found by rendering it, and fitting requests to that."""
