"""`fedcore serve`, `fedcore join` and `fedcore credentials`."""
