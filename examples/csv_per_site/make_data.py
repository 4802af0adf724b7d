"""Writes made-up pump readings: a CSV file for each of three plants, and one of new pumps."""

import csv
import random
from pathlib import Path

COLUMNS = ["vibration", "temperature", "flow", "maker", "condition"]
TYPICAL = {"healthy": (2.0, 55, 100), "worn": (4.5, 62, 94), "blocked": (3.0, 70, 72)}
SPREAD = (0.8, 5, 9)
MAKERS = {"alpha": 0, "beta": 8}  # how much hotter each maker's pumps run

rng = random.Random(0)


def write(path, count, shares, columns=COLUMNS):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for condition in rng.choices(list(TYPICAL), shares, k=count):
            vibration, temperature, flow = map(rng.gauss, TYPICAL[condition], SPREAD)
            maker = rng.choice(list(MAKERS))
            readings = [round(value, 1) for value in (vibration, temperature + MAKERS[maker], flow)]
            writer.writerow(dict(zip(COLUMNS, [*readings, maker, condition], strict=True)))


write("pumps/north.csv", 400, (5, 3, 2))
write("pumps/south.csv", 300, (4, 2, 4), columns=COLUMNS[::-1])
write("pumps/west.csv", 200, (5, 4, 1))
write("new-pumps.csv", 200, (1, 1, 1))
