"""The paper's graph and planner: any two points within the horizon are joined.

One run of Dijkstra's algorithm gives each node's cost to the goal. A step enters the cheapest path
from a node within the horizon, and aims at the last node of that path that is still within it.
"""

from gas_gym.paper.clustering import join_nearby
from gas_gym.routes.following import NearbyRoutes
from gas_gym.routes.places.base import Join, Places
from gas_gym.training_data import TrainingData


class PaperGraph(Places):
    name, routes, joins_nearby = "nearby", NearbyRoutes, True

    def join(self, data: TrainingData) -> Join:
        return join_nearby
