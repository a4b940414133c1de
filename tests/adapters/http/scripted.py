"""A coordinator that keeps to no rule: it says what a test tells it to, and keeps all it hears."""

import anyio
from msgspec import msgpack, structs
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from fedcore import codec
from fedcore.codec import states
from fedcore.weights.modules import layout_of, weights_of
from fedcore_adapters.http import Limits
from fedcore_adapters.http.payloads import merge_announced, read_report
from fedcore_adapters.http.protocol import (
    VERSION_HEADER,
    Join,
    Poll,
    RunEnded,
    RunInfo,
    SiteAssignment,
    SiteProtocolConfig,
    Wait,
)
from fedcore_adapters.http.spool import Spool
from fedcore_adapters.http.stage_specs import describe
from tests.adapters.http.rig import net


class Scripted:
    """Each turn is a dict of `SiteAssignment`'s fields. The offer never mentions a config."""

    insecure = False
    limits = Limits()

    def __init__(self, *turns, stages=(), model=None, announced=None, takes_refusals=True, **terms):
        model = model or net()
        layout = layout_of(model, lambda name: False)
        usual = {"seed": 0, "rounds": 3, "client_metrics": True, "max_examples": 10**9}
        self.terms = SiteProtocolConfig(
            **usual | terms,
            layout=layout,
            stages=tuple(map(describe, stages)),
            threads=1,
            client_timeout=None,
        )
        self.takes_refusals = takes_refusals
        self.weights = weights_of(model, layout)
        self._tensors = {"w": self.weights, "a": merge_announced(announced or {})}
        self._turns = [self._assignment(place, **turn) for place, turn in enumerate(turns)]
        self.bodies, self.uploads, self.objections = [], [], []
        self.app = Starlette(
            routes=[Route("/v1/{path:path}", self._answer, methods=["GET", "POST", "PUT"])]
        )

    @property
    def reports(self):
        return [self._read(upload)[0] for upload in self.uploads]

    @property
    def updates(self):
        cursors = (self._read(upload)[1] for upload in self.uploads)
        base = {f"delta/{name}": tensor for name, tensor in self.weights.items()}
        return [codec.read(cursor, base) for cursor in cursors if cursor.remaining]

    def _read(self, upload):
        (spool := Spool()).write(upload)
        return read_report(spool, len(upload))

    def _assignment(self, place, config=None, **fields):
        usual = SiteAssignment(
            id=str(place),
            kind="train",
            round=place + 1,
            staleness=0,
            weights="w",
            announced="a" if self._tensors["a"] else None,
            config=states.pack(config) if config else b"",
        )
        return structs.replace(usual, **fields)

    async def _answer(self, request):
        path, body, answer = request.path_params["path"], await request.body(), None
        self.bodies.append(body)
        headers = {VERSION_HEADER: "1"}
        if path.startswith("tensors/"):
            return Response(codec.encode(self._tensors[path[-1]]), headers=headers)
        if path == "terms":
            answer = RunInfo(
                session="s",
                client="east",
                terms=self.terms,
                heartbeat=5,
                body=1 << 20,
                takes_notices=True,
                takes_refusals=self.takes_refusals,
            )
        elif path == "join" and (objection := msgpack.decode(body, type=Join).objection):
            self.objections.append(objection)
            del self._turns[
                : self.takes_refusals
            ]  # It takes no refusal for an answer, and goes on asking.
        elif path == "poll":
            answer = await self._instruction(msgpack.decode(body, type=Poll).working)
        elif request.method == "PUT":
            self.uploads.append(body)
            del self._turns[0]
            answer = len(body)
        return Response(msgpack.encode(answer), headers=headers)

    async def _instruction(self, working):
        for _ in range(100):
            if not self._turns:
                return RunEnded("completed")
            if self._turns[0].id != working:
                return self._turns[0]
            await anyio.sleep(0.005)
        return Wait()
