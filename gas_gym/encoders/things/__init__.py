"""The encoder for a fixed camera over objects. A state is where each thing is, then the body."""
