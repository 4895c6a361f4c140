"""Where state is kept. Checkpoints and weights reach files only through a `Place`: a path or a URL."""
