"""Images in a prompt: decoding them, running the tower, and giving the text model its rows."""
