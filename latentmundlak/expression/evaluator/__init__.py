"""Evaluates expressions and their gradients in machine code that is the same for every model.

| Module | Job |
|---|---|
| `routes` | makes each move between units an explicit step, and simplifies |
| `derivatives` | writes the gradient as an expression of the same steps |
| `tape` | orders the steps in loops over blocks, as a table of instructions |
| `machine` | carries out such a table. It is written in `emit`'s notation, with the functions of `elementary` |
"""
