"""The nodes that providers could add to this pool, as each last said."""

import time
from collections.abc import Iterable

from astraray.errors import InvalidInput
from astraray.manifest import Manifest
from astraray_control.indexes.vacancies import Vacancies
from astraray_control.providers.shortfall import imagined
from astraray_control.scheduling.capacity import misfit
from astraray_proto.providers_pb2 import Offer

MOST_OFFERS = 1024
_REMEMBERED = 30


class Offers:
    def __init__(self) -> None:
        self._heard: dict[str, tuple[float, Offer]] = {}

    def hear(self, offers: Iterable[Offer]) -> None:
        now = time.monotonic()
        heard = {name: it for name, it in self._heard.items() if now < it[0] + _REMEMBERED}
        heard |= {offer.name: (now, offer) for offer in offers}
        if len(heard) > MOST_OFFERS:
            raise InvalidInput(f"a pool takes at most {MOST_OFFERS:,} offers")
        self._heard = heard

    def current(self) -> list[Offer]:
        now = time.monotonic()
        return [offer for _, (when, offer) in sorted(self._heard.items()) if now < when + _REMEMBERED]

    def platforms(self) -> set[str]:
        return {offer.machine.platform for offer in self.current() if offer.most}

    def misfit(self, vacancies: Vacancies, manifest: Manifest, platform: str) -> str:
        """Say why one cluster would fit neither on the pool's nodes nor on those that could be added, or nothing."""
        problem = misfit(vacancies, manifest, platform)
        if not problem or not self.platforms():
            return problem
        members = 1 + sum(group.count for group in manifest.workers.values())
        nodes = [imagined(offer, number) for offer in self.current() for number in range(min(offer.most, members))]
        possible = Vacancies({node.name: node for node in nodes})
        for node in nodes:
            possible.on_node(None, node)
        if not (other := misfit(possible, manifest, platform)):
            return ""
        return f"{problem}; of the nodes that a provider could add, {other}" if vacancies.shelves() else other
