"""Training a group of clients in one computation, on one shared copy of the weights.

The model's own `forward` runs once for all of them, under `vmap`. Each client takes the steps that
it would take alone, on the same batches and with the same random draws; only the rounding differs.

Each client has its own copy of the small tensors. Of a large matrix the group shares one copy, and
keeps each client's change as two thin factors, unless a client has so many rows that they would
cost more. If a trial shows that rows do not affect each other, as they do under BatchNorm, short
batches are filled up with rows that no loss sees, so that all clients step together.

    rows        a client's data as tensors
    steps       whose batches go together
    usage       one trial call, which shows what the model does with each of its tensors
    trials      whether a model can train in groups at all
    rule        who trains together, and which tensors are factored or stacked
    stacked     a tensor of which each client has a copy
    linear      a linear layer that steps without a gradient
    factored    a matrix or a table that all share, beside each client's change to it
    calls       gives each torch call the clients' tensors in place of the model's
    losses      each client's loss
    group       the steps, and the clients' updates
    block       all of this for one job
"""
