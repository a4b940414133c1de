"""Differential privacy for single examples, by DP-SGD at each client."""
