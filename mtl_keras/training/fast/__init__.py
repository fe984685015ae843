"""The speed-ups, which `compile(optimize=False)` switches off.

Each gives the plain path's result, and applies only where that is known. Only `compiled` and
`trainer` import this package. `python -m benchmarks.ablation` shows what each one gains.
"""
