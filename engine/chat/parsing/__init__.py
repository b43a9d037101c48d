"""Reading calls from an answer as it arrives."""
