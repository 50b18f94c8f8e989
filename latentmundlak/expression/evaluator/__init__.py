"""Evaluates expressions and their gradients in machine code that is the same for every model.

| Module | Job |
|---|---|
| `routes` | makes each move between units an explicit step, and simplifies |
| `derivatives` | writes the gradient as an expression of the same steps |
| `sweeps` | takes the groups a few at a time, for tapes that evaluate several points at once |
| `tape` | orders the steps in loops over blocks, as a table of instructions |
| `machine` | carries out such a table. Its `instructions` and `elementary` functions are in `emit`'s notation |
| `batches` | runs a tape at many points, on all cores |
"""
