"""From named arrays, however they are laid out, to episodes."""
