"""ROS bags, and the messages in them."""
