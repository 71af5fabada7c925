"""Acts from the files of `gas-gym export`, with only onnxruntime, igraph and NumPy.

    action = ExportedAgent("exported").act(observation)

As a program, it reads an observation from each line of JSON, and writes the action likewise:

    echo '{"observation": [0, 0], "desired_goal": [52, 36]}' | python act_from_export.py exported
"""

import json
import sys
from pathlib import Path

import igraph
import numpy as np
import onnxruntime

# The prices of going against an edge and of leaving the graph, for when nothing else will do.
BACKWARDS, OFF_GRAPH = 1e7, 1e10


def distances(points, point):
    return np.linalg.norm(points - point, axis=-1).astype(float)


class Routes:
    """The cheapest way from every node to a goal, which any of the points `targets` meets."""

    def __init__(self, graph, targets):
        self.graph, self.settings = graph, json.loads(graph["settings"])
        self.nodes = np.array([json.loads(text) for text in graph.vs["embedding"]], np.float32)
        self.targets, self.end = targets, len(self.nodes)
        style, horizon = self.settings["edges"], self.settings["horizon"]

        gaps = np.array([distances(self.nodes, target) for target in targets])
        gap, self.nearest_target = gaps.min(axis=0), gaps.argmin(axis=0)
        joined = np.isin(range(self.end), gaps.argmin(axis=1))  # which nodes lead to the goal
        if style == "nearby":
            joined = gap <= max(horizon, 1.2 * gap.min())
        elif style == "observed":
            joined[np.concatenate(graph.neighborhood(np.flatnonzero(joined), mode="in"))] = True
            joined &= gap <= horizon
            joined[gap.argmin()] = True

        edges, weights = graph.get_edgelist(), np.array(graph.es["weight"] if graph.es else [])
        edges += [edge[::-1] for edge in edges] + [(node, self.end) for node in range(self.end)]
        guess = OFF_GRAPH + 100 * gap
        if style == "events":  # trying a near event beats undoing one
            guess = np.where(gap <= horizon, BACKWARDS + gap, guess)
        weights = [*weights, *BACKWARDS + weights, *np.where(joined, gap, guess)]
        whole = igraph.Graph(edges, directed=True)
        self.costs = np.array(whole.distances(self.end, weights=weights, mode="in")[0])
        self.paths = whole.get_shortest_paths(self.end, weights=weights, mode="in")

    def aim(self, here):
        """Return the point in ψ to head for."""
        style, horizon = self.settings["edges"], self.settings["horizon"]
        away, goal = (
            distances(self.nodes, here),
            self.targets[distances(self.targets, here).argmin()],
        )
        anchor = entry = away.argmin()
        if style != "events":
            others = self.graph.successors(anchor) if style == "observed" else range(self.end)
            choices = [anchor, *(node for node in others if away[node] <= horizon)]
            entry = min(choices, key=lambda node: away[node] + self.costs[node])
        path = self.paths[entry][:0:-1]
        line = np.array([*self.nodes[path], self.targets[self.nearest_target[path[-1]]]])
        if style == "events":  # the objects' next rest, or the goal in place of its own node
            return line[1 if len(line) > 3 else -1]
        last_leg = style == "nearby" or len(self.paths[anchor]) == 2
        if (last_leg and distances(goal, here) <= horizon) or len(line) <= self.settings[
            "hand_over"
        ]:
            return goal

        # Take the last stop within the horizon, unless the path goes a long way round to it.
        in_reach = distances(line, here) <= horizon
        walked = distances(line, np.vstack([here, line[:-1]])).cumsum()
        direct = walked <= (5 * horizon if style == "observed" else np.inf)
        stop = max(np.flatnonzero(in_reach & direct), default=0)
        onward = line[stop:][~in_reach[stop:]]
        if style == "nearby" or not in_reach[stop] or not len(onward):
            return line[stop]
        # Then slide on towards the next stop, until exactly a horizon away.
        offset, along = (line[stop] - here).astype(float), (onward[0] - line[stop]).astype(float)
        lead, slack = offset @ along, max(horizon**2 - offset @ offset, 0)
        share = (np.sqrt(lead**2 + along @ along * slack) - lead) / (along @ along)
        return line[stop] + share * along


def run(network, observation, batch=(1,)):
    """Feed a network the entries that it names. "a/b" is `observation["a"]["b"]`."""
    feed = {}
    for wanted in network.get_inputs():
        value = observation
        for key in [wanted.name] if wanted.name in observation else wanted.name.split("/"):
            value = value[key]
        dtype = np.uint8 if wanted.type == "tensor(uint8)" else np.float32
        feed[wanted.name] = np.array(value, dtype).reshape(*batch, *wanted.shape[len(batch) :])
    return network.run(None, feed)[0]


class ExportedAgent:
    def __init__(self, folder):
        def network(name):
            return onnxruntime.InferenceSession(Path(folder, f"{name}.onnx"))

        self.graph = igraph.Graph.Read_GraphML(str(Path(folder, "graph.graphml")))
        self.settings = json.loads(self.graph["settings"])
        self.psi, self.actor = network("psi"), network("actor")
        self.matcher = network("goal") if self.settings["partial_goals"] else None
        self.goal = self.routes = None

    def as_dict(self, state):
        return state if isinstance(state, dict) else {self.psi.get_inputs()[0].name: state}

    def targets(self, goal):
        if self.matcher and not isinstance(goal, dict):
            (wanted,) = self.matcher.get_inputs()
            if np.size(goal) == np.prod(wanted.shape):
                return run(self.matcher, {"goal": goal}, batch=())
        return run(self.psi, self.as_dict(goal))

    def act(self, observation, goal=None):
        """Return the action for one observation. The goal is `goal`, or else its own."""
        if goal is None:
            goal = observation.get(self.settings["goal_key"], observation.get("desired_goal"))
        if (identity := json.dumps(goal, default=lambda array: array.tolist())) != self.goal:
            self.goal, self.routes = identity, Routes(self.graph, self.targets(goal))
        observation = self.as_dict(observation)
        here = run(self.psi, observation)[0]
        move = self.routes.aim(here) - here
        if self.settings["arrival"]:
            move = np.append(move, self.settings["arrival"])
        move = move if move.any() else np.ones_like(move)
        direction = self.actor.get_inputs()[-1].name
        return run(self.actor, observation | {direction: move / np.linalg.norm(move)})[0]


if __name__ == "__main__":
    agent = ExportedAgent(sys.argv[1])
    for text in sys.stdin:
        print(json.dumps(agent.act(json.loads(text)).tolist()), flush=True)
