"""Faulty clients, for experiments on the robust rules."""

from fedcore.ports.stage import ClientContext, Stage, Update


class SignFlip(Stage, frozen=True, kw_only=True):
    """The clients that are named train as usual, and send their delta reversed and scaled."""

    clients: tuple[str, ...] = ("client-0", "client-5")
    scale: float = 10.0

    def send(self, update: Update, visit: ClientContext) -> Update:
        if update.client in self.clients:
            for change in update.delta.values():
                change.mul_(-self.scale)
        return update
