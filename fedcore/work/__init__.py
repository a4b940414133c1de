"""What every executor runs: a client's turn, the check of its update, and the sum of a block.

In a simulation a `Runner` does all three in one worker. At real sites the `Client` runs at the
site, and the `Intake` and the `Block` at the coordinator. The arithmetic is the same code either
way, which is why the bytes are too.
"""
