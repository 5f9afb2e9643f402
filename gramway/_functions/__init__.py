"""Python functions on a cluster: the `Executor`, and the program that runs its calls."""
