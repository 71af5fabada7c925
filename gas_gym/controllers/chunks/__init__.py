"""The controller that draws short runs of actions, for handling objects."""
