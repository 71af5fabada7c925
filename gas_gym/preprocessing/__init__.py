"""From observations and actions to what the networks take, for training and acting alike."""
