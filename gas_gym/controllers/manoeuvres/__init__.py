"""Control by a model of the motion: a search over short manoeuvres, at every step."""
