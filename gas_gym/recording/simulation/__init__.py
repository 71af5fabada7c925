"""Playing episodes in OGBench's envs.

Worker processes import this folder as a top-level package, which spares them torch. Its modules
therefore import each other relatively, and from gas_gym only `rendering`.
"""
