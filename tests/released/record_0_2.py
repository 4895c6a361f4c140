"""Write pickles/0.2.pt: `PYTHONPATH=RELEASE/src python - < record_0_2.py`, in this folder."""

import torch
import torchmetrics
from torch import nn

import onemesh as om


def main():
    run = om.Run(device="cpu")
    block = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
    model = run.model(nn.Sequential(block, nn.Linear(2, 1)), recompute=True)
    ema, metric = om.EMA(model, 0.5), run.metric(torchmetrics.MeanMetric())
    for rows in run.loader([{"x": torch.ones(2) * n, "name": str(n)} for n in range(4)], 4):
        output = model(rows["x"])
        run.backward(output.mean())
        ema.update()
        metric.update(rows["x"])
        values = {"model": model, "ema": ema, "metric": metric, "batch": run.batch, "rows": rows}
        values |= {"output": output, "per_row": om.PerRow(rows["name"]), "state": run.state_dict()}
        if run.is_main:
            torch.save(values, "pickles/0.2.pt")


if __name__ == "__main__":
    om.launch(main, 2)
