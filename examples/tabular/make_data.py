"""Writes table.csv: Friedman's first regression problem, in which five of eight columns matter."""

import numpy as np

draw = np.random.default_rng(0)
x = draw.uniform(size=(2000, 8))
y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
header = ",".join([*(f"x{n}" for n in range(1, 9)), "target"])
table = np.column_stack([x, y + draw.normal(size=len(y))])
np.savetxt("table.csv", table, fmt="%.5f", delimiter=",", header=header, comments="")
