"""The MLP, the CNNs and the features extractors that the networks are made of."""
