"""Sending XPs to TensorBoard, W&B and MLflow. Live or afterwards, all that is sent is read from the XP's folder."""
