"""A FastAPI service that coordinates a federation while its own routes keep answering.

    fedcore credentials keys --sites north south
    python fastapi_service.py serve keys                  # then, once for each site:
    python fastapi_service.py join keys/sites/north.pem

`GET /status` tells how training goes, and `POST /predict` uses the model once it is trained.
"""

import argparse
from contextlib import asynccontextmanager
from functools import partial

import anyio
import torch
import uvicorn
from fastapi import FastAPI
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData, Federation, events
from fedcore.training import LocalSGD
from fedcore_adapters.http import Coordinator, Credentials, join

TASK = LocalSGD(lr=0.5)


def new_model():
    return nn.Linear(2, 2)


def site_data():
    """Stands for the rows that a site keeps to itself: is the first number the larger?"""
    x = torch.randn(240, 2)
    y = (x[:, 0] > x[:, 1]).long()
    return ClientData(train=TensorDataset(x[:200], y[:200]), test=TensorDataset(x[200:], y[200:]))


def create_app(keys, rounds=20):
    coordinator = Coordinator(Credentials(keys).tokens, wait=None)
    model = new_model()
    federation = Federation(
        task=TASK,
        model=model,
        clients=coordinator.sites,
        rounds=rounds,
        executor=coordinator,
    )
    progress = {"round": 0, "metrics": {}, "finished": False}

    async def train():
        async with federation.start() as run:
            async for event in run.events(events.RoundCompleted):
                progress.update(round=event.round, metrics=event.metrics)
            model.load_state_dict((await run.result()).weights)
            progress["finished"] = True

    @asynccontextmanager
    async def lifespan(app):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(train)
            yield
            tasks.cancel_scope.cancel()

    app = FastAPI(lifespan=lifespan)
    app.mount("/federation", coordinator.app)

    @app.get("/status")
    async def status():
        return {**progress, "sites": coordinator.connected()}

    @app.post("/predict")
    async def predict(row: tuple[float, float]):
        return {"first_is_larger": bool(model(torch.tensor(row)).argmax())}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=["serve", "join"])
    parser.add_argument("path", help="the credentials folder, or a site's bundle")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    if arguments.role == "serve":
        uvicorn.run(create_app(arguments.path), port=arguments.port)
    else:
        url = f"http://127.0.0.1:{arguments.port}/federation"
        site = partial(join, task=TASK, model=new_model(), data=site_data(), bundle=arguments.path)
        print(anyio.run(site, url).reason)
