"""Fit a simulated month of tide-gauge readings in their raw units, and save a plot."""

import numpy as np

import gpbasis as gb
from gpbasis import kernels

random = np.random.default_rng(0)
hours = np.sort(random.uniform(0, 30 * 24, 400))
time = 1.7e9 + 3600 * hours
tide = 900 * np.sin(2 * np.pi * hours / 12.42) * (1 + 0.3 * np.sin(2 * np.pi * hours / 354))
level = 4200 + tide + 150 * np.sin(hours / 70) + 40 * random.normal(size=400)
held_out = np.arange(400) % 5 == 0

kernel = kernels.RBF() * kernels.Periodic()
fit = gb.fit(gb.GP(kernel), gb.Obs(time, level, mask=~held_out))
print(fit)

prediction = fit.predict(time[held_out], noise=True)
errors = prediction.mean - level[held_out]
print(f"Held-out RMSE: {np.sqrt(np.mean(errors**2)):.1f} mm, against a noise of 40 mm")
print(f"Inside their 95% intervals: {np.mean(np.abs(errors) < 1.96 * prediction.std):.0%}")

ax = fit.plot()
ax.set(xlabel="Unix time, s", ylabel="Sea level, mm")
ax.figure.set_size_inches(11, 4)
ax.figure.savefig("example.png", dpi=130)
print("Saved example.png")
