"""Graph-Assisted Stitching (Baek et al., ICML 2025), in the paper's order and in its words.

1. `tdr`: the temporal distance representation ψ, in which a distance is a number of steps.
2. `te_filter`: temporal efficiency, which keeps the states that go straight to where they get.
3. `clustering`: TD-aware clustering of those states into nodes, and edges within the horizon.
4. `subgoal_sampling`: TD-aware subgoals, a horizon away in ψ, for training the low-level policy.
5. `ddpg_bc`: that policy, from IQL critics of a reward along a direction and a DDPG+BC actor.

Acting is Dijkstra's algorithm from the goal, then the farthest node of the path within the horizon:
see `routes/places/nearby.py`. The defaults run this same code. Each departure is behind a setting
that the presets turn off.
"""
