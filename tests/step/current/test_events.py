"""What a step tells its listeners."""

import torch
from torch import nn

import onemesh as om
from onemesh.step.current import step as steps


def test_a_step_tells_what_happens_in_order():
    heard = {}

    def listen(step):
        for name, event in vars(step.events).items():
            event.listen(lambda *args, name=name: heard.setdefault(name, args))

    stop = steps.started.listen(listen)
    with om.Run(device="cpu") as run:
        stop()
        model = run.model(nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
        opt = torch.optim.SGD(model.parameters())
        x = run.split(torch.ones(3, 2))
        batch, mean = run.batch, run.mean(model(x).mean())
        loss = run.backward(mean, weight=3)
        opt.step()

    expected = {
        "model_placed": (model,),
        "batch_given": (batch, x),
        "values_reduced": ("mean", mean),
        "loss_reduced": ((loss, 3),),
        "optimizer_steps": (opt,),
        "optimizer_stepped": (opt,),
    }
    assert [item for item in heard.items() if item[0] in expected] == list(expected.items())
