"""Writing an agent in open formats, for programs that have neither torch nor gas_gym."""
