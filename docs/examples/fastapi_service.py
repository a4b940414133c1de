"""A FastAPI service that coordinates a federation while its own routes keep answering.

    fedcore credentials keys --sites north south
    python fastapi_service.py serve keys                  # then, once for each site:
    python fastapi_service.py join keys/sites/north.pem

`GET /status` tells how training goes, and `POST /predict` answers from the newest model meanwhile.
`PUT /rate/0.1` changes the sites' learning rate. `PUT /sites/west` admits a site, once
`fedcore credentials keys --sites west` has made its bundle. A real service would put those two
behind its own login.
"""

import argparse
from contextlib import asynccontextmanager
from functools import partial

import anyio
import torch
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData, Federation, events
from fedcore.errors import InvalidInput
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
    federation = Federation(
        task=TASK,
        model=new_model(),
        clients=coordinator.sites,
        rounds=rounds,
        executor=coordinator,
    )
    progress = {"round": 0, "metrics": {}, "finished": False}

    async def follow(run):
        async for event in run.events(events.RoundCompleted):
            app.state.model = (await anyio.to_thread.run_sync(run.model)).eval()
            progress.update(round=event.round, metrics=event.metrics)
        await run.result()
        progress["finished"] = True

    @asynccontextmanager
    async def lifespan(app):
        async with federation.start() as run, anyio.create_task_group() as tasks:
            app.state.run, app.state.model = run, run.model().eval()
            tasks.start_soon(follow, run)
            yield
            tasks.cancel_scope.cancel()

    app = FastAPI(lifespan=lifespan)
    app.mount("/federation", coordinator.app)

    @app.exception_handler(InvalidInput)
    async def refuse(request, error):
        return JSONResponse({"detail": str(error)}, 422)

    @app.get("/status")
    async def status():
        return {**progress, "sites": coordinator.connected()}

    @app.post("/predict")
    async def predict(row: tuple[float, float]):
        with torch.no_grad():
            return {"first_is_larger": bool(app.state.model(torch.tensor(row)).argmax())}

    @app.put("/sites/{name}")
    async def admit(name: str):
        return {"from_round": await app.state.run.add_clients([name])}

    @app.put("/rate/{lr}")
    async def change_rate(lr: float):
        return {"from_round": await app.state.run.configure(config={"lr": lr})}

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
