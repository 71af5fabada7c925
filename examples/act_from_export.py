"""Acts from the files of `gas-gym export`, with only onnxruntime, igraph and NumPy.

    action = ExportedAgent("exported").act(observation)

As a program, it reads an observation from each line of JSON, and writes the action likewise:

    echo '{"observation": [0, 0], "desired_goal": [52, 36]}' | python act_from_export.py exported
"""

import heapq
import json
import runpy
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
        self.clearance = np.array(graph.vs["clearance"])
        joined &= ~np.array(graph.vs["risky"], bool) | (gap <= gap.min() + horizon / 4)
        joined &= self.clearance > 0

        edges, weights = graph.get_edgelist(), np.array(graph.es["weight"] if graph.es else [])
        edges += [edge[::-1] for edge in edges] + [(node, self.end) for node in range(self.end)]
        guess = OFF_GRAPH * (1 + (self.clearance == 0)) + 100 * gap
        if style == "events" and not self.settings["avoids"]:  # a near event beats undoing one
            guess = np.where(gap <= horizon, BACKWARDS + gap, guess)
        exits = np.where(joined, gap, guess)
        whole, others = igraph.Graph(edges, directed=True), [*BACKWARDS + weights, *exits]

        def costs():
            return np.array(whole.distances(self.end, weights=[*weights, *others], mode="in")[0])

        if graph.es and any(text != "[]" for text in graph.es["outcomes"]):
            weights = self.expected(weights, exits, costs()[:-1], gap <= gap.min() + horizon / 2)
        self.costs = costs()
        self.paths = whole.get_shortest_paths(self.end, weights=[*weights, *others], mode="in")

    def expected(self, weights, exits, values, at_goal):
        """Return weights under which the shortest paths have the least expected cost."""
        (sources, targets), horizon = (
            np.array(self.graph.get_edgelist()).T,
            self.settings["horizon"],
        )
        rows = [
            (edge, *outcome)
            for edge, text in enumerate(self.graph.es["outcomes"])
            for outcome in json.loads(text)
        ]
        edges, landings, chances = map(np.array, zip(*rows, strict=True))
        stalls, sound = landings == sources[edges], values < BACKWARDS
        leaving = (1 - np.bincount(edges, chances * stalls, len(weights))).clip(min=1e-9)
        ruin = min(20 * values[sound].max(initial=horizon), BACKWARDS / 10)
        for _ in range(10_000):
            # A landing of -1 - n is a failure at node n.
            after = np.append(values.clip(max=ruin), ruin * ~at_goal[::-1])[landings]
            extra = np.bincount(edges, chances * np.where(stalls, 4 * horizon, after), len(weights))
            totals = weights + values[targets]
            totals[edges] = np.minimum((weights + extra) / leaving, weights + ruin)[edges]
            least = np.where(sound, exits, values)
            usable = sound[sources] & sound[targets]
            np.minimum.at(least, sources[usable], totals[usable])
            if np.allclose(least, values, rtol=1e-8):
                break
            values = least
        return np.maximum(totals - values[targets], 1e-3 * weights)

    def aim(self, here):
        """Return the point in ψ to head for."""
        style, horizon = self.settings["edges"], self.settings["horizon"]
        away, goal = (
            distances(self.nodes, here),
            self.targets[distances(self.targets, here).argmin()],
        )
        is_open = (self.clearance > 0) & (away <= horizon)
        anchor = entry = (
            np.where(is_open, away, np.inf).argmin() if is_open.any() else away.argmin()
        )
        # Any straight line within `free` is safe. With nothing in the way, both are the horizon.
        free = min(horizon, self.clearance[anchor] - away[anchor])
        reach = min(horizon, max(free, away[anchor] + horizon / 4))
        if style != "events":
            others = self.graph.successors(anchor) if style == "observed" else range(self.end)
            choices = [anchor, *(node for node in others if away[node] <= free)]
            entry = min(choices, key=lambda node: away[node] + self.costs[node])
        path = self.paths[entry][:0:-1]
        line = np.array([*self.nodes[path], self.targets[self.nearest_target[path[-1]]]])
        waits = self.settings["avoids"] and self.costs[anchor] >= OFF_GRAPH
        line = line[:-1] if waits else line
        if style == "events":  # the objects' next rest, or the goal in place of its own node
            return line[1 if len(line) > 3 - 2 * waits else -1]
        to_goal = distances(goal, here)
        last_leg = len(self.paths[anchor]) == 2 and to_goal <= reach
        hands_over = len(line) <= self.settings["hand_over"] and (
            free == horizon or to_goal <= free
        )
        if (last_leg or hands_over or (style == "nearby" and to_goal <= free)) and not waits:
            return goal

        # Take the last stop in reach, unless the path goes a long way round to it.
        in_reach = distances(line, here) <= reach
        walked = distances(line, np.vstack([here, line[:-1]])).cumsum()
        direct = walked <= (5 * horizon if style == "observed" else np.inf)
        direct = in_reach.cumprod() > 0 if reach > free else direct
        stop = max(np.flatnonzero(in_reach & direct), default=0)
        onward = line[stop:][~in_reach[stop:]]
        if (style == "nearby" and reach == horizon) or not in_reach[stop] or not len(onward):
            return line[stop]
        # Then slide on towards the next stop, to the end of the reach, and aim a horizon that way.
        offset, along = (line[stop] - here).astype(float), (onward[0] - line[stop]).astype(float)
        lead, slack = offset @ along, max(reach**2 - offset @ offset, 0)
        share = (np.sqrt(lead**2 + along @ along * slack) - lead) / (along @ along)
        return here + (offset + share * along) * horizon / reach


class Search:
    """Among objects: a best-first search over the events that `events.onnx` proposes."""

    def __init__(self, network, settings):
        self.network, self.settings = network, settings
        self.grain, self.body = np.float32(settings["grain"]), np.array(settings["body"])

    def successors(self, states, start, goal):
        """For each state, rows of: a successor, its ψ, its cost, the events left, its gap."""
        feed = {"state": states, "start": [start] * len(states), "goal": [goal] * len(states)}
        return self.network.run(None, {name: np.float32(rows) for name, rows in feed.items()})[0]

    def move(self, state, goal):
        """Return the move in ψ of the first event. `goal` has NaN where it leaves a column free."""
        size, here = len(state), self.successors([state], state, goal)[0, 0]
        first = self.first_event(here, goal)
        if first is None:  # The objects are in place, so the body goes to its pose if it has one.
            posed = not np.isnan(goal[self.body]).all()
            chosen = self.body if posed else (self.grain > 0) & self.settings["errands"]
            last = np.where(chosen & ~np.isnan(goal), goal, state)
            first = self.successors([last], state, goal)[0, 0]
        return (first - here)[size:-3]

    def first_event(self, here, goal):
        size, seen, count = len(goal), set(), 0
        # Each node is its rank, the events left, a tie-break, its number, cost, row and first row.
        frontier, best = [(0, here[-2], 0, 0, 0, here, None)], (np.inf, None)
        while frontier and len(seen) < 1000:
            batch = []
            while frontier and len(batch) <= len(seen) // 24:
                _, left, *_, cost, row, first = node = heapq.heappop(frontier)
                if (key := np.floor(row[:size] * self.grain).tobytes()) in seen:
                    continue
                if not left and not batch:
                    return first
                if not left:
                    heapq.heappush(frontier, node)
                    break
                seen.add(key)
                batch.append((row[:size], cost, first))
                best = min(best, (cost + 30 * left, first), key=lambda each: each[0])
            found = self.successors([each[0] for each in batch], here[:size], goal) if batch else []
            for (_, cost, first), rows in zip(batch, found, strict=True):
                for row in rows[1:]:
                    (price, left, gap), count = row[-3:].tolist(), count + 1
                    rank = cost + price + 2 * left, left, round(gap, 1), count
                    origin = row if first is None else first
                    heapq.heappush(frontier, (*rank, cost + price, row, origin))
        return best[1]


class Manoeuvres:
    """The search over manoeuvres. Its code is the library's own, which the export holds."""

    def __init__(self, folder, network):
        self.code = runpy.run_path(str(Path(folder, "manoeuvres.py")))
        self.arrays = arrays = dict(np.load(Path(folder, "manoeuvres.npz")))
        self.state, self.embed, self.action = map(network, ("state", "embed", "action"))
        kind = self.code["Network"]
        parts = [
            kind(*(arrays[f"{name}.{field}"] for field in kind._fields))
            for name in ("change", "hazard")
        ]
        self.motion = self.code["Motion"](*parts, arrays["periods"], arrays["units"])

    def act(self, observation, goal, routes):
        """`goal` is a whole state, or else a partial goal. With no route, it returns None."""
        arrays, form = self.arrays, "whole" if isinstance(goal, dict) else "partial"
        vertices, count = np.vstack([routes.nodes, routes.targets]), routes.end
        following = np.array([path[-2] for path in routes.paths[:count]])
        following = np.where(following < count, following, count + routes.nearest_target)
        squares = np.square(routes.nodes, dtype=float).sum(axis=1)

        def placed(states):
            points = self.embed.run(None, {"state": states})[0]
            return points, (squares - 2.0 * np.float64(points) @ routes.nodes.T).argmin(axis=1)

        def to_go(states):
            return self.code["steps_to_go"](*placed(states), vertices, following, routes.costs)

        state = run(self.state, observation)[0]
        whole = np.zeros_like(state)
        values = run(self.state, goal)[0] if form == "whole" else np.ravel(goal) - arrays["origin"]
        whole[arrays[f"{form}.columns"]] = values
        tolerance = [arrays[f"{form}.{name}"] for name in ("weights", "widths")]
        aim = self.code["Aim"](whole, *tolerance, float(arrays[f"{form}.order"]), to_go)
        search = self.code["Search"](self.motion, state, aim, len(arrays["plan"]))
        if routes.costs[placed(state[None])[1][0]] >= OFF_GRAPH:
            return None
        outputs = search.run(arrays["plan"]).plan[0]
        return run(self.action, {"state": state, "outputs": outputs})[0]


def lookup(observation, name):
    """Return the entry of this name. "a/b" is `observation["a"]["b"]`."""
    for key in [name] if name in observation else name.split("/"):
        observation = observation[key]
    return observation


def run(network, observation, batch=(1,)):
    """Feed a network the entries that it names."""
    feed = {}
    for wanted in network.get_inputs():
        value = lookup(observation, wanted.name)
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
        searches = self.settings["edges"] == "search"
        self.search = Search(network("events"), self.settings) if searches else None
        self.matcher = network("goal") if self.settings["partial_goals"] and not searches else None
        self.chunker = network("chunk") if self.settings.get("chunks") else None
        self.past = self.settings.get("history")
        self.reader = network("features") if self.past and self.past.get("features") else None
        self.place = self.settings.get("place")
        self.locator = network("locate") if self.place else None
        has_motion = Path(folder, "manoeuvres.npz").exists()
        self.manoeuvres = Manoeuvres(folder, network) if has_motion else None
        self.goal = self.wanted = self.routes = self.last = self.belief = None

    def reset(self):
        """Begin an episode. Only an agent with a history or a map remembers the last."""
        self.last = self.belief = None

    def located(self, state, belief=None):
        """Return the state with its place on the map, and the new belief of where the robot is."""
        *entries, _, cells = self.locator.get_inputs()
        known = [isinstance(state, dict) or e.name == self.place["goal_entry"] for e in entries]
        if not isinstance(state, dict):
            blank = {entry.name: np.zeros(entry.shape[1:]) for entry in entries}
            state = blank | {self.place["goal_entry"]: state}
        values = [lookup(state, entry.name) for entry in entries]
        belief = np.zeros(cells.shape[1]) if belief is None else belief
        place, belief = np.split(self.feed(self.locator, *values, known, belief), [-len(belief)])
        return {**state, self.place["key"]: place}, belief

    def at_rest(self, state):
        return {**self.as_dict(state), self.past["key"]: self.past["rest"]}

    def columns(self, state):
        if self.reader:
            return run(self.reader, self.as_dict(state))[0]
        if self.place:
            return state[self.place["key"]]
        return np.concatenate([np.ravel(each) for each in self.entries(self.at_rest(state))[:-1]])

    def history(self, columns):
        """Return each column's last change, then the latest actions."""
        if self.last is not None:
            (history, before, action), periods = self.last, np.array(self.past["periods"])
            changes = columns - before
            changes = changes - periods * np.round(changes / np.where(periods > 0, periods, 1))
            if (np.abs(changes) <= self.past["limits"]).all():
                return np.concatenate([changes, action, history[len(columns) : -len(action)]])
        return self.past["rest"]

    def as_dict(self, state):
        return state if isinstance(state, dict) else {self.psi.get_inputs()[0].name: state}

    def read(self, goal):
        """Return a partial goal as it is, and a whole state as the entries that ψ takes."""
        if self.past and self.past["own_goals"]:
            goal = self.columns(goal)
        if self.matcher and not isinstance(goal, dict):
            (wanted,) = self.matcher.get_inputs()
            if np.size(goal) == np.prod(wanted.shape):
                return goal
        goal = self.located(goal)[0] if self.place else goal
        return self.at_rest(goal) if self.past else self.as_dict(goal)

    def targets(self, goal):
        self.wanted = goal = self.read(goal)
        if isinstance(goal, dict):
            return run(self.psi, goal)
        return run(self.matcher, {"goal": goal}, batch=())

    def entries(self, state):
        return [lookup(self.as_dict(state), each.name) for each in self.psi.get_inputs()]

    def flat(self, state):
        """Return a state, or a partial goal, as the row that the search takes."""
        origin, columns = np.array(self.settings["origin"]), self.settings["goal_columns"]
        row = np.full(len(origin), np.nan)
        if columns and not isinstance(state, dict) and np.size(state) == len(columns):
            row[columns] = state
        else:
            row[:] = np.concatenate([np.ravel(entry) for entry in self.entries(state)])
        return np.float32(row - origin)

    def direction(self, observation, goal):
        if goal is None:
            goal = observation.get(self.settings["goal_key"], observation.get("desired_goal"))
        if self.search:
            move = self.search.move(self.flat(self.as_dict(observation)), self.flat(goal))
        else:
            if (identity := json.dumps(goal, default=lambda array: array.tolist())) != self.goal:
                self.goal, self.routes = identity, Routes(self.graph, self.targets(goal))
            here = run(self.psi, self.as_dict(observation))[0]
            move = self.routes.aim(here) - here
        if self.settings["arrival"]:
            move = np.append(move, self.settings["arrival"])
        move = move if move.any() else np.ones_like(move)
        return move / np.linalg.norm(move)

    def feed(self, network, *values):
        names = [each.name for each in network.get_inputs()]
        return run(network, dict(zip(names, values, strict=True)))[0]

    def act(self, observation, goal=None):
        """Return the action for one observation. The goal is `goal`, or else its own."""
        if self.place:
            observation, self.belief = self.located(observation, self.belief)
        if self.past:
            columns = self.columns(observation)
            history = self.history(columns)
            observation = {**self.as_dict(observation), self.past["key"]: history}
        direction = self.direction(observation, goal)
        action = None
        if self.manoeuvres:
            action = self.manoeuvres.act(self.as_dict(observation), self.wanted, self.routes)
        if action is None:
            action = self.feed(self.actor, *self.entries(observation), direction)
        if self.place and "choices" in self.place:  # In a grid, the action moves the belief.
            gaps = np.abs(np.ravel(action) - self.place["choices"]).sum(axis=1)
            following = self.place["successors"][gaps.argmin()]
            self.belief = np.bincount(following, self.belief, len(following) + 1)[:-1]
        if self.past:
            self.last = history, columns, np.ravel(action)
        return action

    def chunk(self, observation, last, goal=None):
        """Return the next few actions. `last` is a step earlier: at first, `observation` itself."""
        if self.place:
            last = self.located(last, self.belief)[0]
            observation, self.belief = self.located(observation, self.belief)
        entries = *self.entries(observation), *self.entries(last)
        return self.feed(self.chunker, *entries, self.direction(observation, goal))


if __name__ == "__main__":
    agent = ExportedAgent(sys.argv[1])
    for text in sys.stdin:
        print(json.dumps(agent.act(json.loads(text)).tolist()), flush=True)
