"""The paper's method, written plainly: what the speed benchmarks and their tests compare with.

It is eager float32 torch with one module for each network, NumPy sampling, NumPy loops over the
trajectories, and networkx. Of gas_gym it uses only the settings in a `GASConfig`.
"""
