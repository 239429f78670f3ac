"""Plots what `grpo.py --stock --out` wrote. It needs matplotlib: plot_grpo.py PICTURE CSV..."""

import sys

import matplotlib.pyplot as plt
import pandas as pd

picture, *files = sys.argv[1:]
plt.rcParams["svg.fonttype"] = "none"
figure, (rewards, gaps) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for index, file in enumerate(files):
    steps = pd.read_csv(file)
    name, color = steps["format"][0], f"C{index}"
    rewards.plot(steps["step"], steps["reward"], color=color, label=name)
    gaps.plot(steps["step"], steps["stock_gap"], "--", color=color, label=f"transformers, {name} rollouts")
    # The lines lie on each other, so each is narrower than the last.
    gaps.plot(steps["step"], steps["logprob_gap"], color=color, lw=4 / (index + 1), label=f"samebits, {name}")
rewards.set(title="Mean reward", xlabel="step")
gaps.set(title="Largest gap to the rollouts' log-probabilities", xlabel="step")
rewards.legend()
gaps.legend(fontsize="small")
figure.savefig(picture)
