"""A ROS 2 node that drives a wheeled robot by an exported agent.

    python ros_node.py --ros-args -p goal:="[5.5, 2.5]"

Put the exported folder, `robot`, beside this file. `Driver` holds the logic, and is tested by
replaying a bag. `main` has not been run under ROS: try it with the wheels off the ground.
"""

import math
from functools import partial


class Driver:
    """Turns the latest messages into commands. An empty one means stop: `status` says why."""

    def __init__(self, package, goal, most_steps_old=3):
        self.agent, self.error, self.transforms = (
            package.Agent(),
            package.GASError,
            package.Transforms(),
        )
        self.goal, self.most_age = goal, most_steps_old * self.agent.period
        self.messages, self.times, self.state, self.status = {}, {}, None, "starting"

    def receive(self, topic, message, now):
        if hasattr(message, "transforms"):
            self.transforms.add(message)
            message = self.transforms
        self.messages[topic], self.times[topic] = message, now
        # The agent would read a dead scanner's NaNs as open space.
        if hasattr(message, "ranges") and not any(each > 0 for each in message.ranges):
            del self.times[topic]

    def command(self, now):
        """Call it once a period. Returns each value by its field, such as "/cmd_vel/linear/x"."""
        # After a stop the memory is out of date, so the next step begins a new episode.
        state, self.state = self.state, None
        for topic in self.agent.topics:
            age = now - self.times.get(topic, -math.inf)
            if not (0 <= age <= self.most_age or (topic == "/tf_static" and age < math.inf)):
                return self._stop(f"{topic} is silent")
        try:
            seen = self.agent.observation(self.messages)
            if self.agent.arrived(seen, self.goal):
                return self._stop("arrived")
            if state is None and (problem := self.agent.planner.plan(seen, self.goal).problem):
                return self._stop(f"no route: {problem}")
            action, state = self.agent.predict(seen, state, state is None, True, goal=self.goal)
            command = self.agent.command(action)
        except self.error as error:
            return self._stop(f"bad input: {error}")
        self.state, self.status = state, "driving"
        return command

    def _stop(self, why):
        self.status = why
        return {}


def main():
    import rclpy
    import robot
    from geometry_msgs.msg import Twist
    from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
    from rosidl_runtime_py.utilities import get_message

    rclpy.init()
    node = rclpy.create_node("gas_agent")
    goal = node.declare_parameter("goal", rclpy.Parameter.Type.DOUBLE_ARRAY).value
    driver, publisher = Driver(robot, list(goal)), node.create_publisher(Twist, "/cmd_vel", 1)
    latched = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)

    def now():
        return node.get_clock().now().nanoseconds / 1e9

    def receive(topic, message):
        driver.receive(topic, message, now())

    def tick():
        twist, before = Twist(), driver.status
        for path, value in driver.command(now()).items():
            *_, group, axis = path.split("/")
            setattr(getattr(twist, group), axis, value)
        publisher.publish(twist)
        if driver.status != before:
            node.get_logger().info(driver.status)

    for topic, kind in driver.agent.topics.items():
        quality = latched if topic == "/tf_static" else qos_profile_sensor_data
        node.create_subscription(get_message(kind), topic, partial(receive, topic), quality)
    node.create_timer(driver.agent.period, tick)
    try:
        rclpy.spin(node)
    finally:
        if rclpy.ok():
            publisher.publish(Twist())


if __name__ == "__main__":
    main()
