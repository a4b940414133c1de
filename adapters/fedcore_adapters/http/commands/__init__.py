"""`fedcore serve`, `fedcore join`, `fedcore credentials` and `fedcore audit`."""
