"""Jobs done with a model or a checkpoint, above the engine: convert, evaluate, time, inspect and chat."""
