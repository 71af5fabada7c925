"""What learning from images adds: their data, their encoders and the odometry."""
